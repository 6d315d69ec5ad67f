package rpc

import (
	"context"
	"encoding/json"
	"maps"
	"strings"

	"shunt/agent/oslo"
)

// Resource names a class of Neutron's versioned objects.
type Resource string

// The resources that the agents ask for or hear of.
const (
	Port               Resource = "Port"
	SecurityGroup      Resource = "SecurityGroup"
	SecurityGroupRule  Resource = "SecurityGroupRule"
	AddressGroup       Resource = "AddressGroup"
	PortForwarding     Resource = "PortForwarding"
	QoSPolicy          Resource = "QosPolicy"
	Network            Resource = "Network"
	Subnet             Resource = "Subnet"
	Trunk              Resource = "Trunk"
	Subport            Resource = "SubPort"
	LocalIPAssociation Resource = "LocalIPAssociation"
	Log                Resource = "Log"
	NDPProxy           Resource = "NDPProxy"
	ConntrackHelper    Resource = "ConntrackHelper"
	Agent              Resource = "Agent"
)

// Versioned is an oslo.versionedobjects object whose fields are T. A field that is null may be left out.
type Versioned[T any] struct {
	Name    string `json:"versioned_object.name"`
	Version string `json:"versioned_object.version"`
	Data    T      `json:"versioned_object.data"`
}

// Object is a resource of which only the identity has been decoded, so that a fault in the rest spoils no other.
type Object struct {
	ID       string
	Version  string
	Revision int64
	Fields   json.RawMessage
}

// UnmarshalJSON refuses an object whose id is not a UUID, or for an association those of its two ends.
func (o *Object) UnmarshalJSON(text []byte) error {
	var whole Versioned[json.RawMessage]
	if err := json.Unmarshal(text, &whole); err != nil {
		return err
	}
	var identity struct {
		ID       string `json:"id"`
		Revision int64  `json:"revision_number"`
	}
	if err := json.Unmarshal(whole.Data, &identity); err != nil {
		return err
	}
	*o = Object{identity.ID, whole.Version, identity.Revision, whole.Data}
	if localIP, port, joined := strings.Cut(o.ID, "_"); joined && Resource(whole.Name) == LocalIPAssociation {
		return CheckIDs(localIP, port)
	}
	return CheckIDs(o.ID)
}

// Pull fetches the objects whose field has one of the values. They come in the server's own version, which shows
// whether its pushes are heard.
func (c *Client) Pull(ctx context.Context, resource Resource, field string, values []string) ([]Object, error) {
	return c.PullWhere(ctx, resource, field, values, nil)
}

// Filter has the values that objects may have in some of their fields.
type Filter map[string][]string

// PullWhere is Pull for those of the objects that also pass a filter.
func (c *Client) PullWhere(ctx context.Context, resource Resource, field string, values []string, also Filter) ([]Object, error) {
	if len(values) == 0 {
		// To the server, an empty filter can mean every object.
		return nil, nil
	}
	filter := map[string][]string{field: values}
	maps.Copy(filter, also)
	objects, err := CallForList[Object](ctx, c, oslo.Request{Topic: PluginTopic, Method: "bulk_pull", Version: "1.1", Args: map[string]any{
		"resource_type": resource,
		"version":       nil,
		"filter_kwargs": filter,
	}})
	if len(objects) > 0 {
		err = c.noteVersion(resource, objects[0].Version)
	}
	if err != nil {
		return nil, err
	}
	return objects, nil
}
