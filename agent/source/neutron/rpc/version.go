package rpc

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"shunt/agent/oslo"
)

// ZedVersions go into the heartbeat, which makes a later server push these versions beside its own.
var ZedVersions = map[Resource]string{
	Port:                 "1.7",
	SecurityGroup:        "1.5",
	SecurityGroupRule:    "1.2",
	AddressGroup:         "1.2",
	PortForwarding:       "1.3",
	QoSPolicy:            "1.10",
	Network:              "1.1",
	Subnet:               "1.1",
	Trunk:                "1.1",
	Subport:              "1.0",
	ndpProxy:             "1.0",
	"Agent":              "1.1",
	"ConntrackHelper":    "1.0",
	"LocalIPAssociation": "1.0",
	"Log":                "1.0",
}

// laterVersions came after Zed, and only add fields that the agents have no use for. A server takes up to a minute to
// heed a heartbeat, and never heeds that of a disabled agent. Its own version is then all that it pushes.
var laterVersions = map[Resource][]string{
	Port:              {"1.8", "1.9", "1.10", "1.11"},
	SecurityGroup:     {"1.6"},
	SecurityGroupRule: {"1.3"},
	Network:           {"1.2", "1.3"},
	Subnet:            {"1.2"},
}

var errOldServer = errors.New("neutron-server is older than Zed (21.0.0); upgrade it first, or run the stock agent")

// admitServer must pass before the first heartbeat. A server that is told of versions which it lacks fails to push
// those objects, to every agent of the cloud. It is asked for a type that came with Zed, because that fails on an
// older one even if the cloud is empty.
func (c *Client) admitServer(ctx context.Context) error {
	_, err := c.Pull(ctx, ndpProxy, "id", []string{oslo.NewUUID()})
	if remote, ok := errors.AsType[*oslo.RemoteError](err); ok && remote.Class == "InvalidResourceTypeClass" {
		return errOldServer
	}
	return err
}

// checkVersion takes the version in which the server has sent an object of its own accord. Within a major version,
// a later one is read as if it were Zed's.
func (c *Client) checkVersion(resource Resource, version string) error {
	if version == ZedVersions[resource] || slices.Contains(laterVersions[resource], version) {
		return nil
	}
	var zedMajor, zedMinor, major, minor int
	_, errZed := fmt.Sscanf(ZedVersions[resource], "%d.%d", &zedMajor, &zedMinor)
	_, err := fmt.Sscanf(version, "%d.%d", &major, &minor)
	if cmp.Or(errZed, err) != nil || major != zedMajor || minor < zedMinor {
		return fmt.Errorf("cannot read version %.16q of %s, only %s and later ones of that major version",
			version, resource, ZedVersions[resource])
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.unknownVersions[resource] {
		c.Log.Warn("neutron-server is later than this build of Shunt knows, so pushes may be missed; resynchronising periodically",
			"type", resource, "version", version, "interval", c.pollInterval())
		c.unknownVersions[resource] = true
	}
	return nil
}

func (c *Client) pollInterval() time.Duration {
	return cmp.Or(2*c.Settings.ReportInterval, time.Minute)
}
