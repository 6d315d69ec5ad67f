package neutron

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"shunt/agent/oslo"
)

// zedVersions go into the heartbeat, which makes a later server push these versions beside its own.
var zedVersions = map[resourceType]string{
	portResource:           "1.7",
	groupResource:          "1.5",
	ruleResource:           "1.2",
	addressGroupResource:   "1.2",
	portForwardingResource: "1.3",
	qosPolicyResource:      "1.10",
	networkResource:        "1.1",
	subnetResource:         "1.1",
	trunkResource:          "1.1",
	subportResource:        "1.0",
	ndpProxyResource:       "1.0",
	"Agent":                "1.1",
	"ConntrackHelper":      "1.0",
	"LocalIPAssociation":   "1.0",
	"Log":                  "1.0",
}

// laterVersions came after Zed, and only add fields that the agents have no use for. A server takes up to a minute to
// heed a heartbeat, and never heeds that of a disabled agent. Its own version is then all that it pushes.
var laterVersions = map[resourceType][]string{
	portResource:    {"1.8", "1.9", "1.10", "1.11"},
	groupResource:   {"1.6"},
	ruleResource:    {"1.3"},
	networkResource: {"1.2", "1.3"},
	subnetResource:  {"1.2"},
}

// pushEndpoints listens for every known version of a resource, so one change may be received more than once.
func pushEndpoints[Push any](resource resourceType, host string, receive func(context.Context, Push) error) []oslo.Endpoint {
	endpoint := func(version, server string) oslo.Endpoint {
		return oslo.Endpoint{
			Topic: "neutron-vo-" + string(resource) + "-" + version, Server: server, Version: "1.1",
			Methods: map[string]oslo.Method{"push": oslo.Handle(receive)},
		}
	}
	endpoints := []oslo.Endpoint{endpoint(zedVersions[resource], host)}
	for _, version := range laterVersions[resource] {
		endpoints = append(endpoints, endpoint(version, ""))
	}
	return endpoints
}

var errOldServer = errors.New("neutron-server is older than Zed (21.0.0); upgrade it first, or run the stock agent")

// admitServer must pass before the first heartbeat. A server that is told of versions which it lacks fails to push
// those objects, to every agent of the cloud. It is asked for a type that came with Zed, because that fails on an
// older one even if the cloud is empty.
func (l *link) admitServer(ctx context.Context) error {
	_, err := l.pull(ctx, ndpProxyResource, "id", []string{oslo.NewUUID()})
	if remote, ok := errors.AsType[*oslo.RemoteError](err); ok && remote.Class == "InvalidResourceTypeClass" {
		return errOldServer
	}
	return err
}

// checkVersion takes the version in which the server has sent an object of its own accord. Within a major version,
// a later one is read as if it were Zed's.
func (l *link) checkVersion(resource resourceType, version string) error {
	if version == zedVersions[resource] || slices.Contains(laterVersions[resource], version) {
		return nil
	}
	var zedMajor, zedMinor, major, minor int
	_, errZed := fmt.Sscanf(zedVersions[resource], "%d.%d", &zedMajor, &zedMinor)
	_, err := fmt.Sscanf(version, "%d.%d", &major, &minor)
	if cmp.Or(errZed, err) != nil || major != zedMajor || minor < zedMinor {
		return fmt.Errorf("cannot read version %.16q of %s, only %s and later ones of that major version",
			version, resource, zedVersions[resource])
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.unknownVersions[resource] {
		l.log.Warn("neutron-server is later than this build of Shunt knows, so pushes may be missed; resynchronising periodically",
			"type", resource, "version", version, "interval", l.pollInterval())
		put(&l.unknownVersions, resource, true)
	}
	return nil
}

func (l *link) pollInterval() time.Duration { return cmp.Or(2*l.settings.ReportInterval, time.Minute) }

// pollUnknownServer calls refresh periodically once the server has shown an unknown version, until ctx ends.
func (l *link) pollUnknownServer(ctx context.Context, refresh func()) {
	ticker := time.NewTicker(l.pollInterval())
	defer ticker.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-ticker.C:
		}
		l.mu.Lock()
		unknown := len(l.unknownVersions) > 0
		l.mu.Unlock()
		if unknown {
			refresh()
		}
	}
}
