package oslo

import (
	"crypto/rand"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"strings"
)

const envelopeVersion = "2.0"

// envelope is the body of every AMQP message. Its payload is JSON inside a JSON string.
type envelope struct {
	Version string `json:"oslo.version"`
	Message string `json:"oslo.message"`
}

// request is a call or, without MessageID, a cast.
type request struct {
	Method     string          `json:"method"`
	Args       json.RawMessage `json:"args"`
	Version    string          `json:"version,omitempty"`
	Namespace  string          `json:"namespace,omitempty"`
	UniqueID   string          `json:"_unique_id"`
	MessageID  string          `json:"_msg_id,omitempty"`
	ReplyQueue string          `json:"_reply_q,omitempty"`
	IsAdmin    bool            `json:"_context_is_admin"`
	RequestID  string          `json:"_context_request_id"`
}

// reply answers a call. One without Ending only says that the server is still working.
type reply struct {
	Result json.RawMessage `json:"result"`
	// Failure is a RemoteError, as JSON inside a string once more.
	Failure   *string `json:"failure"`
	Ending    bool    `json:"ending"`
	MessageID string  `json:"_msg_id"`
	UniqueID  string  `json:"_unique_id"`
}

// RemoteError is a Python exception that a call raised.
type RemoteError struct {
	Class   string `json:"class"`
	Module  string `json:"module"`
	Message string `json:"message"`
}

func (e *RemoteError) Error() string { return fmt.Sprintf("remote %s: %s", e.Class, e.Message) }

// failure encodes e so that oslo.messaging can raise it: that takes the constructor's arguments and a traceback.
func (e *RemoteError) failure() string {
	text, _ := json.Marshal(struct { // Strings always encode.
		*RemoteError
		Traceback []string `json:"tb"`
		Args      []string `json:"args"`
		Keywords  struct{} `json:"kwargs"`
	}{RemoteError: e, Traceback: []string{}, Args: []string{e.Message}})
	return string(text)
}

// decode stores the result of a call in result, unless that is nil, or returns the call's failure.
func (r *reply) decode(result any) error {
	if r.Failure != nil {
		remote := new(RemoteError)
		if err := json.Unmarshal([]byte(*r.Failure), remote); err != nil {
			return fmt.Errorf("decode failure: %w", err)
		}
		return remote
	}
	if result == nil {
		return nil
	}
	if err := checkShape(r.Result); err != nil {
		return err
	}
	if err := json.Unmarshal(r.Result, result); err != nil {
		return fmt.Errorf("decode result: %w", err)
	}
	return nil
}

func seal(message any, limit int) ([]byte, error) {
	payload, err := json.Marshal(message)
	if err != nil {
		return nil, err
	}
	body, err := json.Marshal(envelope{envelopeVersion, string(payload)})
	if err != nil {
		return nil, err
	}
	return body, checkSize(body, limit)
}

// unseal never quotes the body in an error: a request's context may hold a user's token. A field of the wrong type is an
// error, but the others are still decoded.
func unseal(body []byte, limit int, message any) error {
	if err := checkSize(body, limit); err != nil {
		return err
	}
	var e envelope
	if err := json.Unmarshal(body, &e); err != nil {
		return fmt.Errorf("decode envelope: %w", err)
	}
	if !strings.HasPrefix(e.Version, "2.") {
		return fmt.Errorf("envelope version %.16q is not %s", e.Version, envelopeVersion)
	}
	if err := json.Unmarshal([]byte(e.Message), message); err != nil {
		return fmt.Errorf("decode message: %w", err)
	}
	return nil
}

// newID returns 32 random hexadecimal digits.
func newID() string {
	var id [16]byte
	rand.Read(id[:])
	return hex.EncodeToString(id[:])
}

// NewUUID returns a random UUID in its usual notation.
func NewUUID() string {
	id := newID()
	return id[:8] + "-" + id[8:12] + "-4" + id[13:16] + "-8" + id[17:20] + "-" + id[20:]
}
