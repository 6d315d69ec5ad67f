//go:build e2e

package lab_test

import (
	"net/netip"
	"os"
	"strconv"
	"strings"
	"testing"
	"time"

	"shunt/lab"
	"shunt/lab/labtest"
	"shunt/lab/load"
)

// stackCounters returns a namespace's protocol counters by names such as "Udp:InDatagrams".
func stackCounters(t *testing.T, ns *lab.Namespace) map[string]int {
	t.Helper()
	counters := map[string]int{}
	for _, file := range []string{"snmp", "netstat"} {
		var text []byte
		labtest.Must(t, ns.Do(func() (err error) {
			text, err = os.ReadFile("/proc/thread-self/net/" + file)
			return err
		}))
		// Each line of names is followed by one of values.
		lines := strings.Split(string(text), "\n")
		for i := 0; i+1 < len(lines); i += 2 {
			names, values := strings.Fields(lines[i]), strings.Fields(lines[i+1])
			for j := 1; j < len(names); j++ {
				counters[names[0]+names[j]], _ = strconv.Atoi(values[j])
			}
		}
	}
	return counters
}

func TestAMixHoldsWhatItPromises(t *testing.T) {
	ctx := deadline(t, time.Minute)
	l := labtest.New(t)
	client, err := l.AddHost("client")
	labtest.Must(t, err)
	server, err := l.AddHost("server")
	labtest.Must(t, err)
	path := load.Path{Client: client.Namespace, Server: server.Namespace, Target: netip.AddrPortFrom(server.ManagementIP, 5500), Flows: 1024}
	crowd, err := load.Open(ctx, load.Crowd, path)
	labtest.Must(t, err)
	defer crowd.Close()
	path.Target, path.Crowd = netip.AddrPortFrom(server.ManagementIP, 5000), crowd
	mix, err := load.Open(ctx, load.Mix, path)
	labtest.Must(t, err)
	defer mix.Close()

	before, operations := stackCounters(t, server.Namespace), 0
	// That takes the crowd's flows round twice.
	for operations < 103 {
		sample, err := mix.Run(ctx, time.Nanosecond)
		labtest.Must(t, err)
		operations += sample.Operations
	}
	after := stackCounters(t, server.Namespace)
	for name, each := range map[string]int{"Tcp:PassiveOpens": 1, "Udp:OutDatagrams": 2, "Udp:InDatagrams": 2 + 20} {
		if got := after[name] - before[name]; got != each*operations {
			t.Errorf("the server's %s grew by %d in %d operations, want %d for each", name, got, operations, each)
		}
	}
	// The server sends eleven responses, and a FIN, which the kernel counts as data.
	if got := after["TcpExt:TCPOrigDataSent"] - before["TcpExt:TCPOrigDataSent"]; got != 12*operations {
		t.Errorf("the server sent %d segments of data in %d operations, want 12 for each", got, operations)
	}
	if got := (after["IpExt:InOctets"] - before["IpExt:InOctets"]) / operations; got < load.BulkBytes || got > load.BulkBytes*5/4 {
		t.Errorf("the server got %d bytes for each operation, want 64 KiB, the small packets and their headers", got)
	}
}
