// Package dns passes the queries that ports send to certain addresses on to resolvers that the node can reach. It serves
// UDP only, and keeps no cache.
package dns

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"

	"golang.org/x/net/dns/dnsmessage"

	"shunt/agent/datagram"
	"shunt/agent/l2/plan"
	"shunt/agent/l2/punt"
	"shunt/agent/model"
	"shunt/agent/ovs/vswitch"
	"shunt/flows"
)

// maxAnswer is the most that resolvers send over UDP.
const maxAnswer = 4096

// Extension is the dns_forwarder extension.
type Extension struct{ Settings *model.DNSForwarderSettings }

// Spec names the extension and its limit.
func (Extension) Spec() punt.Spec {
	return punt.Spec{Name: "dns_forwarder", Punt: flows.PuntDNS, Limit: vswitch.Meter{Rate: 200, Burst: 200}}
}

// Serves leaves routers out. Their packets come from ports that have been served already, or from outside.
func (Extension) Serves(p *model.Port) bool { return !p.BelongsToRouter() }

// Diverts returns the forwarder's addresses.
func (e Extension) Diverts() (addresses []netip.Addr) {
	for _, address := range e.Settings.Addresses {
		addresses = append(addresses, address.Addr())
	}
	return addresses
}

// Port takes a port's queries before its firewall sees them. They never leave the bridge, and so earn no lease.
func (e Extension) Port(_ *plan.Pass, p plan.Port) plan.Share {
	if !e.Serves(p.Wired.Port) {
		return plan.Share{Verdict: model.Accelerate()}
	}
	share := plan.Share{Uniform: true, Verdict: model.AccelerateExcept("queries to the DNS forwarder")}
	for _, address := range e.Settings.Addresses {
		share.Flows = append(share.Flows, flows.DNSQueries(p.Wired, address))
	}
	return share
}

// Answer asks the resolvers in their order, until one answers.
func (e Extension) Answer(ctx context.Context, _ *model.Port, frame []byte) ([][]byte, error) {
	query, header, err := readQuery(frame)
	if err != nil {
		return nil, fmt.Errorf("%w: %w", punt.ErrMalformed, err)
	}
	// A resolver may trust the node's address with an update or a notification, which no guest must send in its name.
	if header.OpCode != 0 {
		return nil, nil
	}
	err = errors.New("upstream_dns_server_ports is empty")
	for _, resolver := range e.Settings.Upstreams {
		var answer []byte
		if answer, err = e.ask(ctx, resolver, query.Payload, header.ID); err == nil {
			return datagram.Datagram{From: query.To, To: query.From, Payload: answer}.Frames(rand.Uint32()), nil
		}
	}
	return nil, fmt.Errorf("no resolver has answered: %w", err)
}

// readQuery checks the whole message, but not the data of its records.
func readQuery(frame []byte) (query datagram.Datagram, header dnsmessage.Header, err error) {
	if query, err = datagram.Parse(frame); err != nil {
		return query, header, err
	}
	var parser dnsmessage.Parser
	if header, err = parser.Start(query.Payload); err != nil {
		return query, header, err
	}
	questions, err := parser.AllQuestions()
	if err != nil {
		return query, header, err
	}
	if header.Response || len(questions) != 1 {
		return query, header, errors.New("the message is not a query with one question")
	}
	return query, header, errors.Join(parser.SkipAllAnswers(), parser.SkipAllAuthorities(), parser.SkipAllAdditionals())
}

// ask uses a socket of its own, so that guests who choose the same ID cannot get each other's answers.
func (e Extension) ask(ctx context.Context, resolver netip.AddrPort, query []byte, id uint16) ([]byte, error) {
	ctx, cancel := context.WithTimeout(ctx, e.Settings.Timeout)
	defer cancel()
	conn, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(resolver))
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	if _, err := conn.Write(query); err != nil {
		return nil, err
	}
	answer := make([]byte, maxAnswer+1)
	for {
		length, err := conn.Read(answer)
		switch {
		case ctx.Err() != nil:
			return nil, fmt.Errorf("wait for %s: %w", resolver, ctx.Err())
		case err != nil:
			return nil, err
		case length > maxAnswer:
			return nil, fmt.Errorf("the answer of %s has more than %d bytes", resolver, maxAnswer)
		}
		if header, err := new(dnsmessage.Parser).Start(answer[:length]); err == nil && header.Response && header.ID == id {
			return answer[:length], nil
		}
	}
}
