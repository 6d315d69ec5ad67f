package neutron

import (
	"context"
	"encoding/json"
	"fmt"
	"net/netip"
	"reflect"
	"slices"

	"shunt/agent/model"
	"shunt/agent/oslo"
)

type subnet struct {
	prefix  netip.Prefix
	gateway netip.Addr
}

func decodeSubnet(o object) (_ *subnet, err error) {
	var w struct {
		CIDR    string `json:"cidr"`
		Gateway string `json:"gateway_ip"`
	}
	if err := json.Unmarshal(o.fields, &w); err != nil {
		return nil, err
	}
	var s subnet
	if s.prefix, err = parsePrefix(w.CIDR); err != nil {
		return nil, err
	}
	if w.Gateway != "" {
		if s.gateway, err = parseAddr(w.Gateway); err != nil {
			return nil, err
		}
	}
	return &s, nil
}

func (c *composition) addSubnets() {
	complete := true
	for _, id := range c.source.subnets {
		complete = c.has(query{subnetQuery, id}) && complete
		if s := c.cache.subnets.get(id); s != nil {
			c.port.Subnets = append(c.port.Subnets, model.PortSubnet{Prefix: s.prefix, Gateway: slices.Contains(c.port.IPs, s.gateway)})
		}
	}
	if !complete {
		c.port.Subnets = c.former.Subnets
	}
}

// dvrMACs follows the nodes' DVR MACs. One call is made at a time, so that an older list never replaces a newer one.
type dvrMACs struct {
	// fetches has the node's name while a call is due.
	fetches *backlog[string]
	busy    bool
	// known is the server's last word, and sent what the agent has.
	known, sent *model.DVRMACs
}

// changed returns the MACs if the agent's copy is out of date, and otherwise nil.
func (d *dvrMACs) changed() *model.DVRMACs {
	if reflect.DeepEqual(d.known, d.sent) {
		return nil
	}
	d.sent = d.known
	return d.known
}

// dvrEndpoint ignores the list that comes with an update: two servers' lists may overtake each other.
func (s *SwitchSource) dvrEndpoint() oslo.Endpoint {
	return oslo.Endpoint{
		Topic: "q-agent-notifier-dvr-update", Server: s.node.Host, Version: "1.8",
		Methods: map[string]oslo.Method{"dvr_mac_address_update": oslo.Handle(func(ctx context.Context, _ struct{}) error {
			s.post(ctx, func() { s.dvr.fetches.add(s.node.Host) })
			return nil
		})},
	}
}

func (s *SwitchSource) startDVRFetch(ctx context.Context) {
	if s.dvr.busy || s.dvr.fetches.take(1) == nil {
		return
	}
	s.dvr.busy = true
	var macs *model.DVRMACs
	s.inBackground(ctx, func() (err error) {
		macs, err = s.fetchDVRMACs(ctx)
		return err
	}, func(err error) {
		s.dvr.busy = false
		if err != nil {
			s.dvr.fetches.retry(s.node.Host, false)
			return
		}
		s.dvr.fetches.succeeded(s.node.Host)
		s.dvr.known = macs
	})
}

// fetchDVRMACs has the server allocate this node's MAC, if it has none yet.
func (s *SwitchSource) fetchDVRMACs(ctx context.Context) (*model.DVRMACs, error) {
	macs, err := s.listDVRMACs(ctx, s.node.Host)
	if err != nil || macs.Local != (model.MAC{}) {
		return macs, err
	}
	var own wireDVRMAC
	if err := s.call(ctx, oslo.Request{
		Topic: pluginTopic, Method: "get_dvr_mac_address_by_host", Version: "1.0", Args: map[string]string{"host": s.node.Host},
	}, &own); err != nil {
		return nil, err
	}
	if macs.Local, err = model.ParseMAC(own.MAC); err != nil {
		return nil, fmt.Errorf("read this node's DVR MAC: %w", err)
	}
	// The database ignores the case of host names, so the list may have had it after all.
	macs.Remote = slices.DeleteFunc(macs.Remote, func(mac model.MAC) bool { return mac == macs.Local })
	return macs, nil
}

type wireDVRMAC struct {
	Host string `json:"host"`
	MAC  string `json:"mac_address"`
}

// listDVRMACs leaves Local zero if host has no MAC yet.
func (l *link) listDVRMACs(ctx context.Context, host string) (*model.DVRMACs, error) {
	all, err := callForList[wireDVRMAC](ctx, l, oslo.Request{Topic: pluginTopic, Method: "get_dvr_mac_address_list", Version: "1.0"})
	if err != nil {
		return nil, err
	}
	macs := new(model.DVRMACs)
	for _, entry := range all {
		switch mac, err := model.ParseMAC(entry.MAC); {
		case err != nil:
			l.log.Warn("ignoring a DVR MAC", "host", entry.Host, "error", err)
		case entry.Host == host:
			macs.Local = mac
		default:
			macs.Remote = append(macs.Remote, mac)
		}
	}
	slices.SortFunc(macs.Remote, model.MAC.Compare)
	return macs, nil
}
