// Package rpctest plays neutron-server in the unit tests of the Neutron sources.
package rpctest

import (
	"bytes"
	"context"
	"embed"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"pgregory.net/rapid"

	"shunt/agent/oslo"
	"shunt/agent/source/neutron/rpc"
)

//go:embed testdata
var testdata embed.FS

// Captured decodes what a Zed server sent, with each pair of edits replacing the first text by the second.
func Captured[T any](t *testing.T, name string, edits ...string) (value T) {
	t.Helper()
	file, err := testdata.ReadFile("testdata/" + name + ".json")
	if err != nil {
		t.Fatal(err)
	}
	text := string(file)
	for i := 0; i < len(edits); i += 2 {
		if !strings.Contains(text, edits[i]) {
			t.Fatalf("%s has no %s", name, edits[i])
		}
		text = strings.ReplaceAll(text, edits[i], edits[i+1])
	}
	if err := json.Unmarshal([]byte(text), &value); err != nil {
		t.Fatal(err)
	}
	return value
}

// Message is a notification's arguments or, without Topic, the result of a call.
type Message struct {
	Topic, Method string
	// Resource tells the results of bulk_pull apart.
	Resource rpc.Resource
	Body     json.RawMessage
}

// Conversation has one of each message that an agent hears. They were captured from a Zed server. Ids were then
// changed and some list entries added, so that all are about node1 and reach its compilers.
type Conversation []Message

// ReadConversation returns that of the "switch" or of the "router".
func ReadConversation(t rapid.TB, name string) (c Conversation) {
	text, err := testdata.ReadFile("testdata/" + name + ".jsonl")
	if err != nil {
		t.Fatal(err)
	}
	for line := range bytes.Lines(text) {
		var m Message
		if err := json.Unmarshal(line, &m); err != nil {
			t.Fatal(err)
		}
		c = append(c, m)
	}
	return c
}

// Replay answers a source's calls from a conversation.
type Replay struct {
	Conversation
	// Refused says that a result could not be decoded.
	Refused atomic.Bool
}

// Offline lets a source be made that never dials.
var Offline = rpc.Settings{Broker: oslo.Config{TransportURL: "rabbit://"}, ResponseTimeout: time.Hour}

// Answer stands in for a client's Exchange.
func (r *Replay) Answer(_ context.Context, request oslo.Request, result any) error {
	args, _ := request.Args.(Fields)
	resource, _ := args["resource_type"].(rpc.Resource)
	i := slices.IndexFunc(r.Conversation, func(m Message) bool {
		return m.Topic == "" && m.Method == request.Method && m.Resource == resource
	})
	if i < 0 {
		panic(fmt.Sprint("the conversation has no reply to ", request))
	}
	if result == nil {
		return nil
	}
	err := json.Unmarshal(r.Conversation[i].Body, result)
	if err != nil {
		r.Refused.Store(true)
	}
	return err
}

// Deliver runs the handler of a notification.
func Deliver(endpoints []oslo.Endpoint, m Message) error {
	i := slices.IndexFunc(endpoints, func(e oslo.Endpoint) bool { return e.Topic == m.Topic })
	return endpoints[i].Methods[m.Method](context.Background(), m.Body)
}

// ToJSON panics if value cannot be encoded.
func ToJSON(value any) json.RawMessage {
	text, err := json.Marshal(value)
	if err != nil {
		panic(err)
	}
	return text
}

// absent, as the result of rewrite's function, removes a value from its object or list.
type absent struct{}

// Rewrite passes every value of a JSON text through change, the inner ones first, in an order that is always the same.
func Rewrite(text json.RawMessage, change func(path string, value any) any) json.RawMessage {
	var visit func(path string, value any) any
	visit = func(path string, value any) any {
		switch container := value.(type) {
		case Fields:
			for _, key := range slices.Sorted(maps.Keys(container)) {
				if container[key] = visit(path+"/"+key, container[key]); container[key] == (absent{}) {
					delete(container, key)
				}
			}
		case []any:
			for i := range container {
				container[i] = visit(path+"/", container[i])
			}
			value = slices.DeleteFunc(container, func(item any) bool { return item == absent{} })
		}
		return change(path, value)
	}
	var root any
	if err := json.Unmarshal(text, &root); err != nil {
		panic(err)
	}
	return ToJSON(visit("", root))
}

// Shuffle returns c with the lists in its replies in any order, but for those that keep says have a meaning.
func Shuffle(t *rapid.T, c Conversation, keep func(method, path string) bool) Conversation {
	c = slices.Clone(c)
	for i, m := range c {
		if m.Topic != "" {
			continue
		}
		c[i].Body = Rewrite(m.Body, func(path string, value any) any {
			if list, ok := value.([]any); ok && len(list) > 1 && !keep(m.Method, path) {
				return rapid.Permutation(list).Draw(t, path)
			}
			return value
		})
	}
	return c
}
