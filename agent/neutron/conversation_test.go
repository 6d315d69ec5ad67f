package neutron

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"slices"
	"sync/atomic"

	"pgregory.net/rapid"

	"shunt/agent/oslo"
)

// A message is a notification's arguments or, without Topic, the result of a call.
type message struct {
	Topic, Method string
	// Resource tells the results of bulk_pull apart.
	Resource resourceType
	Body     json.RawMessage
}

// A conversation has one of each message that an agent hears. They were captured from a Zed server. Ids were then
// changed and some list entries added, so that all are about node1 and reach its compilers.
type conversation []message

func readConversation(t rapid.TB, name string) (c conversation) {
	text, err := os.ReadFile("testdata/" + name + ".jsonl")
	if err != nil {
		t.Fatal(err)
	}
	for line := range bytes.Lines(text) {
		var m message
		if err := json.Unmarshal(line, &m); err != nil {
			t.Fatal(err)
		}
		c = append(c, m)
	}
	return c
}

// replay answers a source's calls from a conversation.
type replay struct {
	conversation
	// refused says that a result could not be decoded.
	refused atomic.Bool
}

var offline = Settings{Broker: oslo.Config{TransportURL: "rabbit://"}, ResponseTimeout: retention}

func (r *replay) exchange(_ context.Context, request oslo.Request, result any) error {
	args, _ := request.Args.(fields)
	resource, _ := args["resource_type"].(resourceType)
	i := slices.IndexFunc(r.conversation, func(m message) bool {
		return m.Topic == "" && m.Method == request.Method && m.Resource == resource
	})
	if i < 0 {
		panic(fmt.Sprint("the conversation has no reply to ", request))
	}
	if result == nil {
		return nil
	}
	err := json.Unmarshal(r.conversation[i].Body, result)
	if err != nil {
		r.refused.Store(true)
	}
	return err
}

// deliver runs the handler of a notification.
func deliver(endpoints []oslo.Endpoint, m message) error {
	i := slices.IndexFunc(endpoints, func(e oslo.Endpoint) bool { return e.Topic == m.Topic })
	return endpoints[i].Methods[m.Method](context.Background(), m.Body)
}

func toJSON(value any) json.RawMessage {
	text, err := json.Marshal(value)
	if err != nil {
		panic(err)
	}
	return text
}

// absent, as the result of rewrite's function, removes a value from its object or list.
type absent struct{}

// rewrite passes every value of a JSON text through change, the inner ones first, in an order that is always the same.
func rewrite(text json.RawMessage, change func(path string, value any) any) json.RawMessage {
	var visit func(path string, value any) any
	visit = func(path string, value any) any {
		switch container := value.(type) {
		case fields:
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
	return toJSON(visit("", root))
}
