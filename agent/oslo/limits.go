package oslo

import (
	"errors"
	"fmt"
)

// ErrTooLarge is returned for a message over Config.MaxMessageSize, or with JSON that is too deep or has too many values.
var ErrTooLarge = errors.New("message too large")

const (
	// maxDepth is five times that of a pushed port, the deepest thing that Neutron sends.
	maxDepth = 64
	// maxValues is about what real objects put into a message of the default size. "{}," takes three bytes to send and
	// hundreds to hold, so the size alone does not bound the memory.
	maxValues = 1 << 22
	// maxName is AMQP's limit for a queue, beyond which a reply would break the connection. Ids are held to it too.
	maxName = 255
	// maxErrorText bounds what an error that quotes a value adds to the log or to a reply, in characters.
	maxErrorText = 1000
)

func checkSize(body []byte, limit int) error {
	if len(body) > limit {
		return fmt.Errorf("%w: %d bytes, and the limit is %d", ErrTooLarge, len(body), limit)
	}
	return nil
}

// checkShape takes valid JSON.
func checkShape(text []byte) error {
	var depth, values int
	var quoted, escaped bool
	for _, c := range text {
		switch {
		case escaped:
			escaped = false
		case quoted:
			quoted, escaped = c != '"', c == '\\'
		case c == '"':
			quoted = true
		case c == '{', c == '[':
			if depth++; depth > maxDepth {
				return fmt.Errorf("%w: nested more than %d deep", ErrTooLarge, maxDepth)
			}
			fallthrough
		case c == ',':
			if values++; values > maxValues {
				return fmt.Errorf("%w: more than %d values", ErrTooLarge, maxValues)
			}
		case c == '}', c == ']':
			depth--
		}
	}
	return nil
}

func brief(text string) string { return fmt.Sprintf("%.*s", maxErrorText, text) }
