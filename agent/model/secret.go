package model

import "fmt"

// Secret is text that fmt, slog and encoding/json leave out. Only a conversion to string reveals it.
type Secret string

// Redacted stands where a secret was left out.
const Redacted = "<redacted>"

// Format hides the secret from every verb.
func (Secret) Format(f fmt.State, _ rune) { fmt.Fprint(f, Redacted) }

// MarshalText hides the secret from encoders.
func (Secret) MarshalText() ([]byte, error) { return []byte(Redacted), nil }
