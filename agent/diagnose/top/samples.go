package top

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"shunt/agent/frame"
	"shunt/agent/linux/capture"
	"shunt/agent/model"
)

// sampleRate is how many packets a second are sampled at one place. It finds a connection's share to within a few percent.
const sampleRate = 1000

// oneIn returns how many packets a sample should stand for, at the rate that was last measured.
func (t *talker) oneIn() (n uint32) {
	t.update(func() { n = uint32(max(1, (t.sent.Packets+t.received.Packets)/sampleRate)) })
	return n
}

// sampleFrames samples each guest's device, and what enters each router's namespace.
func (n *node) sampleFrames(context.Context) (func() error, error) {
	// owners says whose a sampler's frames are, if they are anyone's.
	owners := map[*capture.Sampler]func(capture.Frame, packet) (t *talker, sent bool){}
	end := func() (failed error) {
		var closers []func()
		for sampler, ownerOf := range owners {
			sample, err := sampler.Take()
			failed, closers = errors.Join(failed, err), append(closers, sampler.Close)
			for _, f := range sample.Frames {
				p := parseFrame(f)
				if t, sent := ownerOf(f, p); t != nil {
					t.addSample(p, sent, Rate{float64(f.Length) * sample.Weight, sample.Weight})
				}
			}
		}
		all(closers)
		return failed
	}

	onDevice := map[int]map[model.SegmentID]*talker{}
	for _, p := range n.ports {
		if !p.shown || p.index == 0 {
			continue
		}
		if byTag := onDevice[p.index]; byTag != nil {
			byTag[p.TrunkVLAN] = &p.talker
			continue
		}
		byTag := map[model.SegmentID]*talker{p.TrunkVLAN: &p.talker}
		onDevice[p.index] = byTag
		sampler, err := capture.Device(p.index, p.oneIn())
		if errors.Is(err, unix.ENODEV) {
			continue
		} else if err != nil {
			return end, fmt.Errorf("port %s: %w", p.Label(), err)
		}
		owners[sampler] = func(f capture.Frame, in packet) (*talker, bool) {
			if p.TrunkDevice == "" {
				in.vlan = 0
			}
			return byTag[in.vlan], !f.Outgoing
		}
	}
	for r, ns := range n.namespaces {
		var sampler *capture.Sampler
		err := ns.Do(func() (err error) {
			sampler, err = capture.Arrivals(r.oneIn())
			return err
		})
		if err != nil {
			return end, fmt.Errorf("router %s: %w", r.Label(), err)
		}
		owners[sampler] = func(f capture.Frame, _ packet) (*talker, bool) {
			if f.ForOthers {
				return nil, false
			}
			return &r.talker, false
		}
	}
	return end, nil
}

func (t *talker) addSample(p packet, sent bool, rate Rate) {
	t.addFlow(p.Tuple, sent, seen{sampled: rate})
	if p.syn {
		t.update(func() { t.syns += rate.Packets })
	}
}

// packet is what a sample tells. Its tuple is zero unless it is IP, and a later fragment has no ports.
type packet struct {
	model.Tuple
	vlan model.SegmentID
	syn  bool
}

func parseFrame(sampled capture.Frame) packet {
	const tcpFlagsAt, syn, ack = 13, 0x02, 0x10
	h, p := frame.Parse(sampled.Head), packet{vlan: model.SegmentID(sampled.VLAN)}
	if h.VLAN != nil && p.vlan == 0 {
		p.vlan = model.SegmentID(binary.BigEndian.Uint16(h.VLAN) & 0x0fff)
	}
	if h.IPv4 != nil || h.IPv6 != nil {
		first := h.Packet()
		p.Tuple = model.Tuple{Protocol: first.Protocol, Source: first.Source, Destination: first.Destination}
		p.syn = p.Protocol == model.TCP && h.Transport != nil && h.Transport[tcpFlagsAt]&(syn|ack) == syn
	}
	return p
}
