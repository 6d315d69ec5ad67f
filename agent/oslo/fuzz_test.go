package oslo

import (
	"bytes"
	"compress/zlib"
	"context"
	"encoding/json"
	"errors"
	"strings"
	"testing"

	amqp "github.com/rabbitmq/amqp091-go"
)

const testLimit = 1 << 16

func enveloped(payload string) []byte {
	body, _ := json.Marshal(envelope{envelopeVersion, payload}) // Strings always encode.
	return body
}

func deflated(body []byte) []byte {
	var packed bytes.Buffer
	w := zlib.NewWriter(&packed)
	_, _ = w.Write(body) // A buffer takes everything.
	w.Close()
	return packed.Bytes()
}

// served is what became of one request to an endpoint whose method "note" takes a text.
type served struct {
	notes  int
	answer *reply
	queue  string
	err    error
}

func serveOne(body []byte) (s served) {
	e := Endpoint{Version: "1.4", Methods: map[string]Method{"note": Handle(func(context.Context, struct{ Text string }) error {
		s.notes++
		return nil
	})}}
	s.answer, s.queue, s.err = e.handle(context.Background(), body, testLimit, new(recentIDs))
	return s
}

func nested(depth int) string { return strings.Repeat("[", depth) + strings.Repeat("]", depth) }

func call(fields string) string { return `{"_msg_id": "7", "_reply_q": "replies", ` + fields + `}` }

// calls gives the exception that answers each.
var calls = []struct{ payload, class string }{
	{call(`"method": "note", "args": {"text": "[[\"{"}`), ""},
	{call(`"method": "note", "args": {"other": ` + nested(maxDepth-1) + `}`), ""},
	{call(`"method": "note", "args": {"other": ` + nested(maxDepth) + `}`), "RuntimeError"},
	{call(`"method": "note", "args": {"text": 7}`), "RuntimeError"},
	{call(`"method": "note", "args": []`), "RuntimeError"},
	{call(`"method": "note", "version": 1`), "RuntimeError"},
	{call(`"method": ["note"]`), "RuntimeError"},
	{call(`"method": "note", "version": "9.0"`), "UnsupportedVersion"},
	{call(`"method": "` + strings.Repeat("x", 2*maxErrorText) + `"`), "NoSuchMethod"},
	{call(`"args": {}`), "NoSuchMethod"},
}

func TestBadCallIsAnsweredAndReportedButNotRun(t *testing.T) {
	for _, c := range calls {
		s := serveOne(enveloped(c.payload))
		if s.answer == nil || s.answer.MessageID != "7" || s.queue != "replies" {
			t.Fatalf("%.100s: answered with %+v on %q", c.payload, s.answer, s.queue)
		}
		var class string
		if remote, ok := errors.AsType[*RemoteError](s.answer.decode(nil)); ok {
			class = remote.Class
		}
		if good := c.class == ""; class != c.class || (s.notes == 1) != good || (s.err == nil) != good {
			t.Errorf("%.100s: ran %d times, raised %q and reported %v; want %q", c.payload, s.notes, class, s.err, c.class)
		}
	}
}

func TestHealthProbeIsNoBadMessage(t *testing.T) {
	s := serveOne(enveloped(call(`"method": "pod_health_probe_method_ignore_errors"`)))
	if s.err != nil || s.answer == nil || s.answer.Failure == nil {
		t.Errorf("got %+v", s)
	}
}

func TestMessageBeyondTheLimitsIsRefused(t *testing.T) {
	inflated, err := inflate(amqp.Delivery{
		Headers: amqp.Table{"compression": "application/x-gzip"}, Body: deflated(make([]byte, 16*testLimit)),
	}, testLimit)
	if err != nil || len(inflated) != testLimit+1 {
		t.Errorf("inflated to %d bytes: %v", len(inflated), err)
	}
	result := func(text string) error { return (&reply{Result: json.RawMessage(text)}).decode(new(any)) }
	for what, err := range map[string]error{
		"size":             serveOne(inflated).err,
		"reply queue":      serveOne(enveloped(`{"_reply_q": "` + strings.Repeat("x", maxName+1) + `"}`)).err,
		"depth of args":    serveOne(enveloped(`{"args": ` + nested(maxDepth+1) + `}`)).err,
		"depth of result":  result(nested(maxDepth + 1)),
		"values of result": result("[" + strings.Repeat("0,", maxValues) + "0]"),
	} {
		if !errors.Is(err, ErrTooLarge) {
			t.Errorf("%s: got %v", what, err)
		}
	}
}

func FuzzRequest(f *testing.F) {
	for _, c := range calls {
		f.Add(c.payload)
	}
	f.Add(`{"method": "note", "args": {"text": "a"}, "version": "1.1", "_unique_id": "1", "_context_request_id": "req-1"}`)
	f.Fuzz(func(t *testing.T, payload string) {
		s := serveOne(enveloped(payload))
		if s.err != nil && s.notes > 0 {
			t.Errorf("was run, and refused: %v", s.err)
		}
		if s.answer == nil {
			if s.err == nil && s.notes == 0 {
				t.Error("was dropped without a word")
			}
			return
		}
		var heard reply
		body, err := seal(s.answer, testLimit)
		if err := errors.Join(err, unseal(body, testLimit, &heard)); err != nil || len(s.queue) > maxName {
			t.Fatalf("the answer cannot be sent to %q: %v", s.queue, err)
		}
		if err := heard.decode(nil); errors.As(err, new(*RemoteError)) != (s.notes == 0) {
			t.Errorf("ran %d times, and was answered with %v", s.notes, err)
		}
	})
}

func FuzzReply(f *testing.F) {
	for _, fields := range []string{
		`"result": [{"a": 1}], "failure": null, "ending": true`, `"result": null, "ending": false`, `"ending": "yes"`,
		`"failure": "{\"class\": \"KeyError\", \"module\": \"builtins\", \"message\": \"a\"}"`, `"failure": "null"`, `"failure": {}`,
	} {
		f.Add(`{"_msg_id": "7", ` + fields + `}`)
	}
	f.Add(`{"_msg_id": "8", "ending": true}`)
	f.Fuzz(func(t *testing.T, payload string) {
		s, done := &session{Conn: &Conn{config: Config{MaxMessageSize: testLimit}}}, make(chan outcome, 1)
		s.calls.Store("7", done)
		// A second outcome would block.
		refusal, _ := s.receiveReply(enveloped(payload)), s.receiveReply(enveloped(payload))
		if len(done) == 0 {
			return
		}
		o := <-done
		if o.reply.MessageID != "7" || (o.err == nil) != (refusal == nil) {
			t.Errorf("the call ended with %+v, and %v was reported", o, refusal)
		}
		if o.reply.Failure != nil && o.reply.decode(new(any)) == nil {
			t.Error("a failure was taken for a result")
		}
	})
}

func FuzzDelivery(f *testing.F) {
	body := enveloped(calls[0].payload)
	f.Add("", body)
	f.Add("application/x-gzip", deflated(body))
	f.Add("application/x-bz2", []byte("BZh91AY&SY"))
	f.Add("application/x-lzma", body)
	f.Fuzz(func(t *testing.T, compression string, body []byte) {
		inflated, err := inflate(amqp.Delivery{Headers: amqp.Table{"compression": compression}, Body: body}, testLimit)
		if err != nil {
			return
		}
		if len(inflated) > max(len(body), testLimit+1) {
			t.Errorf("inflated to %d bytes", len(inflated))
		}
		if s := serveOne(inflated); s.notes > 0 && (s.err != nil || !json.Valid(inflated)) {
			t.Errorf("was run: %v", s.err)
		}
	})
}
