package rpc

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"shunt/agent/model"
	"shunt/agent/oslo"
)

// ZedVersions go into the heartbeat, which makes a later server push these versions beside its own.
var ZedVersions = map[Resource]string{
	Port:               "1.7",
	SecurityGroup:      "1.5",
	SecurityGroupRule:  "1.2",
	AddressGroup:       "1.2",
	PortForwarding:     "1.3",
	QoSPolicy:          "1.10",
	Network:            "1.1",
	Subnet:             "1.1",
	Trunk:              "1.1",
	Subport:            "1.0",
	NDPProxy:           "1.0",
	Agent:              "1.1",
	ConntrackHelper:    "1.0",
	LocalIPAssociation: "1.0",
	Log:                "1.0",
}

// laterVersions came after Zed, and only add fields. A server always pushes its own version. It takes up to a minute to
// heed a heartbeat, and never heeds that of a disabled agent, so that may be all that it pushes.
var laterVersions = map[Resource][]string{
	Port:              {"1.8", "1.9", "1.10", "1.11"},
	SecurityGroup:     {"1.6"},
	SecurityGroupRule: {"1.3"},
	Network:           {"1.2", "1.3"},
	Subnet:            {"1.2"},
}

// ReleaseOf returns the first release that has a version of Port. It tells none after 2024.2 apart.
func ReleaseOf(portVersion string) model.Release {
	switch portVersion {
	case "", ZedVersions[Port]:
		return model.Zed
	case "1.8":
		return model.Release2023_2
	case "1.9":
		return model.Release2024_1
	default:
		return model.Release2024_2
	}
}

// Release returns the earliest that the server can have, or zero until a pull has returned a port. It never falls, since
// the old and the new servers answer in turn while a cloud is upgraded.
func (c *Client) Release() model.Release {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.release
}

var errOldServer = errors.New("neutron-server is older than Zed (21.0.0); upgrade it first, or run the stock agent")

// admitServer must pass before the first heartbeat. A server that is told of versions which it lacks fails to push
// those objects, to every agent of the cloud. It is asked for a type that came with Zed, because that fails on an
// older one even if the cloud is empty.
func (c *Client) admitServer(ctx context.Context) error {
	_, err := c.Pull(ctx, NDPProxy, "id", []string{oslo.NewUUID()})
	if remote, ok := errors.AsType[*oslo.RemoteError](err); ok && remote.Class == "InvalidResourceTypeClass" {
		return errOldServer
	}
	return err
}

// noteVersion takes the version in which the server has answered a pull.
func (c *Client) noteVersion(resource Resource, version string) error {
	if err := c.checkVersion(resource, version); err != nil || resource != Port {
		return err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if release := ReleaseOf(version); release > c.release {
		c.Log.Info("neutron-server has shown its release", "at_least", release)
		c.release = release
	}
	return nil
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
