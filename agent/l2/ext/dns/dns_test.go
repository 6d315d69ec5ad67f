package dns

import (
	"errors"
	"net/netip"
	"strings"
	"testing"

	"golang.org/x/net/dns/dnsmessage"

	"shunt/agent/datagram"
	"shunt/agent/l2/punt"
	"shunt/agent/model"
)

// lonely has no resolver, and so sends nothing.
var lonely = Extension{&model.DNSForwarderSettings{}}

func frameOf(payload []byte) []byte {
	end := datagram.End{AddrPort: netip.MustParseAddrPort("10.0.0.1:53")}
	return datagram.Datagram{From: end, To: end, Payload: payload}.Frames(0)[0]
}

func message(t testing.TB, header dnsmessage.Header, questions int) []byte {
	m := dnsmessage.Message{Header: header, Additionals: []dnsmessage.Resource{{
		Header: dnsmessage.ResourceHeader{Name: dnsmessage.MustNewName("."), Class: 1232}, Body: &dnsmessage.OPTResource{},
	}}}
	for range questions {
		m.Questions = append(m.Questions, dnsmessage.Question{Name: dnsmessage.MustNewName("host.example."), Type: dnsmessage.TypeA})
	}
	packed, err := m.Pack()
	if err != nil {
		t.Fatal(err)
	}
	return packed
}

func fate(t *testing.T, payload []byte) string {
	switch _, err := lonely.Answer(t.Context(), nil, frameOf(payload)); {
	case errors.Is(err, punt.ErrMalformed):
		return "malformed"
	case err == nil:
		return "ignored"
	case !strings.Contains(err.Error(), "upstream_dns_server_ports is empty"):
		t.Error(err)
	}
	return "forwarded"
}

func TestOnlyQueriesAreForwarded(t *testing.T) {
	const update = 5
	query := message(t, dnsmessage.Header{}, 1)
	for i, c := range []struct {
		payload []byte
		want    string
	}{
		{query, "forwarded"},
		{query[:len(query)-1], "malformed"},
		{nil, "malformed"},
		{message(t, dnsmessage.Header{}, 2), "malformed"},
		{message(t, dnsmessage.Header{Response: true}, 1), "malformed"},
		{message(t, dnsmessage.Header{OpCode: update}, 1), "ignored"},
	} {
		if got := fate(t, c.payload); got != c.want {
			t.Errorf("message %d is %s, not %s", i, got, c.want)
		}
	}
}

func FuzzAnswer(f *testing.F) {
	f.Add(message(f, dnsmessage.Header{}, 1))
	f.Fuzz(func(t *testing.T, payload []byte) {
		const responseAndOpcode = 0xf8
		if fate(t, payload) == "forwarded" && payload[2]&responseAndOpcode != 0 {
			t.Errorf("%x is no query", payload)
		}
	})
}
