package rpctest

import (
	"encoding/json"
	"errors"
	"fmt"

	"shunt/agent/source/neutron/rpc"
)

// Fields are those of an object, as the server sends them.
type Fields = map[string]any

// UUID returns the nth id.
func UUID(n int) string { return fmt.Sprintf("00000000-0000-4000-8000-%012d", n) }

// Wrap makes a versioned object of fields.
func Wrap(f Fields) Fields { return Fields{"versioned_object.data": f} }

// NewObject returns the object with the nth id.
func NewObject(id, revision int, f Fields) (o rpc.Object) {
	f["id"], f["revision_number"] = UUID(id), revision
	text, err := json.Marshal(Wrap(f))
	if err = errors.Join(err, json.Unmarshal(text, &o)); err != nil {
		panic(err)
	}
	return o
}

// WrapAll makes a list of versioned objects.
func WrapAll(objects ...Fields) []Fields {
	list := []Fields{}
	for _, f := range objects {
		list = append(list, Wrap(f))
	}
	return list
}

// QoSRule returns a rule of the named class.
func QoSRule(name string, f Fields) Fields {
	return Fields{"versioned_object.name": name, "versioned_object.data": f}
}

// PushOf returns the push of objects in Zed's version.
func PushOf(resource rpc.Resource, event string, objects ...Fields) Message {
	return Message{
		Topic: "neutron-vo-" + string(resource) + "-" + rpc.ZedVersions[resource], Method: "push",
		Body: ToJSON(Fields{"event_type": event, "resource_list": WrapAll(objects...)}),
	}
}
