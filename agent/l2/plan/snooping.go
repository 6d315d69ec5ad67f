package plan

import (
	"slices"
	"strconv"
	"strings"

	"shunt/agent/model"
	"shunt/agent/ovs/vswitch"
)

// The keys of other_config that shape IGMP snooping: two of a patch port, and one of the bridge.
const (
	configFlood        = "mcast-snooping-flood"
	configFloodReports = "mcast-snooping-flood-reports"
	configKeepUnknown  = "mcast-snooping-disable-flood-unregistered"
)

// configuredKey is the key of the bridge's external_ids that lists those whose value came from an option.
const configuredKey = "shunt-igmp-options"

// addSnooping sets IGMP snooping up on the integration bridge, which is the first of rows, and on its patch ports.
//
// Where an option is not set, a bridge that snoops already keeps its value, unless an option that has since been removed
// put it there. Neither a takeover nor an upgrade of the server then changes where multicast goes. Any other bridge gets
// the default of the server's release, and so has to wait for that.
func (p *Plan) addSnooping(rows vswitch.Rows) {
	igmp, bridge := p.state.Settings.IGMP, &rows.Bridges[0]
	if igmp.Snooping && p.state.Release == 0 {
		return
	}
	bridge.Snooping, bridge.ExternalIDs = &igmp.Snooping, map[string]string{configuredKey: ""}
	if !igmp.Snooping {
		return
	}
	have := p.state.Bridges[bridge.Name]
	var configured []string
	choose := func(column map[string]string, key string, option *bool, fallback bool) string {
		switch {
		case option != nil:
			configured = append(configured, key)
			return strconv.FormatBool(*option)
		case have.Snooping && column[key] != "" && !slices.Contains(strings.Fields(have.ExternalIDs[configuredKey]), key):
			return column[key]
		default:
			return strconv.FormatBool(fallback)
		}
	}
	floods := p.state.Release < model.Release2024_1
	var keepUnknown *bool
	if igmp.FloodUnregistered != nil {
		keepUnknown = new(!*igmp.FloodUnregistered)
	}
	bridge.Config = map[string]string{configKeepUnknown: choose(have.OtherConfig, configKeepUnknown, keepUnknown, !floods)}
	for i, patch := range rows.Ports {
		if column := p.state.Interfaces[patch.Name].Port.OtherConfig; patch.Bridge == bridge.Name {
			rows.Ports[i].Config = map[string]string{
				configFlood:        choose(column, configFlood, igmp.Flood, floods),
				configFloodReports: choose(column, configFloodReports, igmp.FloodReports, true),
			}
		}
	}
	slices.Sort(configured)
	bridge.ExternalIDs[configuredKey] = strings.Join(slices.Compact(configured), " ")
}
