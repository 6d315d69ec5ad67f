package neutron

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"regexp"
	"strings"

	"shunt/agent/model"
	"shunt/agent/oslo"
)

// resourceType names a class of Neutron's versioned objects.
type resourceType string

const (
	portResource           resourceType = "Port"
	groupResource          resourceType = "SecurityGroup"
	ruleResource           resourceType = "SecurityGroupRule"
	addressGroupResource   resourceType = "AddressGroup"
	portForwardingResource resourceType = "PortForwarding"
	qosPolicyResource      resourceType = "QosPolicy"
	networkResource        resourceType = "Network"
	subnetResource         resourceType = "Subnet"
	trunkResource          resourceType = "Trunk"
	subportResource        resourceType = "SubPort"
	ndpProxyResource       resourceType = "NDPProxy"
)

// versioned is an oslo.versionedobjects object whose fields are T. A field that is null may be left out.
type versioned[T any] struct {
	Name    string `json:"versioned_object.name"`
	Version string `json:"versioned_object.version"`
	Data    T      `json:"versioned_object.data"`
}

// object is a resource of which only the identity has been decoded, so that a fault in the rest spoils no other.
type object struct {
	id       string
	version  string
	revision int64
	fields   json.RawMessage
}

func (o *object) UnmarshalJSON(text []byte) error {
	var whole versioned[json.RawMessage]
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
	*o = object{identity.ID, whole.Version, identity.Revision, whole.Data}
	return checkIDs(o.id)
}

// pull fetches the objects whose field has one of the values. They come in the server's own version, which shows
// whether its pushes are heard.
func (l *link) pull(ctx context.Context, resource resourceType, field string, values []string) ([]object, error) {
	if len(values) == 0 {
		// To the server, an empty filter can mean every object.
		return nil, nil
	}
	objects, err := callForList[object](ctx, l, oslo.Request{Topic: pluginTopic, Method: "bulk_pull", Version: "1.1", Args: map[string]any{
		"resource_type": resource,
		"version":       nil,
		"filter_kwargs": map[string][]string{field: values},
	}})
	if len(objects) > 0 {
		err = l.checkVersion(resource, objects[0].version)
	}
	if err != nil {
		return nil, err
	}
	return objects, nil
}

// networkEndpoint hands receive the id of each network that is updated.
func networkEndpoint(host string, receive func(ctx context.Context, id string) error) oslo.Endpoint {
	type args struct{ Network struct{ ID string } }
	return oslo.Endpoint{
		Topic: "q-agent-notifier-network-update", Server: host, Version: "1.4",
		Methods: map[string]oslo.Method{"network_update": oslo.Handle(func(ctx context.Context, a args) error {
			if err := checkIDs(a.Network.ID); err != nil {
				return err
			}
			return receive(ctx, a.Network.ID)
		})},
	}
}

var uuidPattern = regexp.MustCompile(`^[[:xdigit:]]{8}(-[[:xdigit:]]{4}){3}-[[:xdigit:]]{12}$`)

// checkIDs lets only UUIDs in: ids end up in the names of devices, files and chains.
func checkIDs(ids ...string) error {
	for _, id := range ids {
		if !uuidPattern.MatchString(id) {
			return fmt.Errorf("id %.64q is not a UUID", id)
		}
	}
	return nil
}

// parseMAC refuses all zeros, which a rule takes for any MAC.
func parseMAC(text string) (model.MAC, error) {
	mac, err := model.ParseMAC(text)
	if err == nil && mac == (model.MAC{}) {
		return mac, errors.New("the MAC address is all zeros")
	}
	return mac, err
}

// parseAddr refuses an IPv6 zone, which netip lets hold any text.
func parseAddr(text string) (netip.Addr, error) {
	addr, err := netip.ParseAddr(text)
	if err == nil && addr.Zone() != "" {
		return netip.Addr{}, fmt.Errorf("address %.64q has a zone", text)
	}
	return addr, err
}

// parsePrefix reads a prefix or a single address, and clears the host bits.
func parsePrefix(text string) (netip.Prefix, error) {
	if !strings.Contains(text, "/") {
		addr, err := parseAddr(text)
		return netip.PrefixFrom(addr, addr.BitLen()), err
	}
	prefix, err := netip.ParsePrefix(text)
	return prefix.Masked(), err
}
