package l2

import (
	"context"
	"fmt"
	"reflect"
	"slices"

	"shunt/agent/model"
	"shunt/agent/oslo"
	"shunt/agent/source/neutron/rpc"
)

// dvrMACs follows the nodes' DVR MACs. One call is made at a time, so that an older list never replaces a newer one.
type dvrMACs struct {
	// fetches has the node's name while a call is due.
	fetches *rpc.Backlog[string]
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
func (s *Source) dvrEndpoint() oslo.Endpoint {
	return oslo.Endpoint{
		Topic: "q-agent-notifier-dvr-update", Server: s.node.Host, Version: "1.8",
		Methods: map[string]oslo.Method{"dvr_mac_address_update": oslo.Handle(func(ctx context.Context, _ struct{}) error {
			s.post(ctx, func() { s.dvr.fetches.Add(s.node.Host) })
			return nil
		})},
	}
}

func (s *Source) startDVRFetch(ctx context.Context) {
	if s.dvr.busy || s.dvr.fetches.Take(1) == nil {
		return
	}
	s.dvr.busy = true
	var macs *model.DVRMACs
	s.inBackground(ctx, func() (err error) {
		macs, err = s.fetchDVRMACs(ctx)
		return err
	}, func(err error) {
		s.dvr.busy = false
		s.dvr.fetches.Finish(s.node.Host, err)
		if err == nil {
			s.dvr.known = macs
		}
	})
}

// fetchDVRMACs has the server allocate this node's MAC, if it has none yet.
func (s *Source) fetchDVRMACs(ctx context.Context) (*model.DVRMACs, error) {
	macs, err := listDVRMACs(ctx, s.Client, s.node.Host)
	if err != nil || macs.Local != (model.MAC{}) {
		return macs, err
	}
	var own wireDVRMAC
	if err := s.Call(ctx, oslo.Request{
		Topic: rpc.PluginTopic, Method: "get_dvr_mac_address_by_host", Version: "1.0", Args: map[string]string{"host": s.node.Host},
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
func listDVRMACs(ctx context.Context, server *rpc.Client, host string) (*model.DVRMACs, error) {
	all, err := rpc.CallForList[wireDVRMAC](ctx, server, oslo.Request{Topic: rpc.PluginTopic, Method: "get_dvr_mac_address_list", Version: "1.0"})
	if err != nil {
		return nil, err
	}
	macs := new(model.DVRMACs)
	for _, entry := range all {
		switch mac, err := model.ParseMAC(entry.MAC); {
		case err != nil:
			server.Log.Warn("ignoring a DVR MAC", "host", entry.Host, "error", err)
		case entry.Host == host:
			macs.Local = mac
		default:
			macs.Remote = append(macs.Remote, mac)
		}
	}
	slices.SortFunc(macs.Remote, model.MAC.Compare)
	return macs, nil
}
