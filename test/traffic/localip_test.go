//go:build e2e

package traffic_test

import (
	"errors"
	"net/netip"
	"strings"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"shunt/agent/model"
	"shunt/agent/source/topology"
	"shunt/lab"
	"shunt/lab/labtest"
)

// In localIPTopology, the clients may open connections only to the two addresses of "cache" and "owner".
const localIPTopology = `
nodes:
  - {name: node1, tunnel_address: 10.91.0.1}
  - {name: node2, tunnel_address: 10.91.0.2}
networks:
  - {name: blue, type: vxlan, vni: 100}
  - {name: red, type: vxlan, vni: 200}
security_groups:
  - {name: clients, rules: [{direction: egress, remote_prefix: 10.0.0.8/29}]}
  - {name: servers, rules: [{direction: egress}, {direction: ingress, remote_prefix: 10.0.0.0/24}]}
ports:
  - {name: client, network: blue, node: node1, mac: "fa:16:3e:00:00:01", addresses: [10.0.0.1], security_groups: [clients]}
  - {name: bare, network: blue, node: node1, mac: "fa:16:3e:00:00:02", addresses: [10.0.0.2], port_security: false}
  - {name: far, network: blue, node: node2, mac: "fa:16:3e:00:00:03", addresses: [10.0.0.3], security_groups: [clients]}
  - {name: cache, network: blue, node: node1, mac: "fa:16:3e:00:00:08", addresses: [10.0.0.8], security_groups: [servers],
     local_ips: [{address: 10.0.0.10}]}
  - {name: open-cache, network: blue, node: node1, mac: "fa:16:3e:00:00:09", addresses: [10.0.0.9], port_security: false,
     local_ips: [{address: 10.0.0.11}]}
  - {name: owner, network: blue, node: node2, mac: "fa:16:3e:00:00:0a", addresses: [10.0.0.10], security_groups: [servers]}
  - {name: stranger, network: red, node: node1, mac: "fa:16:3e:00:00:01", addresses: [10.0.0.1], port_security: false}
`

func TestLocalIPs(t *testing.T) {
	for name, options := range map[string]lab.Options{
		"openvswitch": {Accelerate: true},
		"hybrid":      {Firewall: model.HybridFirewall},
		"static":      {Firewall: model.NoFirewall, Config: "[local_ip]\nstatic_nat = true"},
	} {
		t.Run(name, func(t *testing.T) { cloud{labtest.NewCluster(t, localIPTopology, options)}.localIPs(options) })
	}
}

// answeredBy waits until an address leads from a VM to a server, which must see the VM's own address.
func (c cloud) answeredBy(from, network, address, server string) (probe *labtest.Probe) {
	c.Helper()
	c.AwaitThat(from+" reaches "+server+" at "+address+" by "+network, func() (err error) {
		if probe, err = c.Probe(c.At(from), network, address+":80", time.Second); err != nil {
			return err
		}
		return errors.Join(labtest.Equal(probe.Server, server+":80"), labtest.Equal(probe.Source.Addr(), c.VM(from).IPv4()))
	})
	return probe
}

func (c cloud) localIPs(options lab.Options) {
	const local = "10.0.0.10"
	for _, server := range []string{"cache", "open-cache", "owner", "bare"} {
		c.Serve(c.At(server), server, 80, "tcp", "udp")
	}
	if options.Accelerate {
		c.Must(c.AwaitFastPath(c.Deadline(), true))
	}
	c.step("a node's VMs reach its server, under either address at once", func(c cloud) {
		var probes []*labtest.Probe
		for _, client := range []string{"client", "bare"} {
			for address, server := range map[string]string{local: "cache", "10.0.0.8": "cache", "10.0.0.11": "open-cache"} {
				probes = append(probes, c.answeredBy(client, "tcp", address, server), c.answeredBy(client, "udp", address, server))
			}
			if output := c.Command(c.At(client), "ping", "-c1", "-W20", local); !strings.Contains(output, "from "+local) {
				c.Error(output)
			}
		}
		for _, probe := range probes {
			for range batch {
				c.Must(probe.Exchange())
			}
		}
		c.Must(c.answeredBy("client", "tcp", local, "cache").Echo(1 << 18))
		c.Command(c.At("bare"), "ping", "-c1", "-W20", "-s3000", "10.0.0.11")
		// The userspace datapath damages UDP's later fragments when a flow changes their address.
		if c.Datapath == model.KernelDatapath || options.Firewall != model.NoFirewall {
			c.Must(c.answeredBy("bare", "udp", "10.0.0.11", "open-cache").RoundTrip(strings.Repeat("fragments ", 300)+"\n", labtest.Patience))
		}
		c.answeredBy("cache", "tcp", "10.0.0.2", "bare")
	})
	c.step("a ping is answered from the address that it asked, beside traffic with the other", func(c cloud) {
		tcp, udp := c.answeredBy("bare", "tcp", "10.0.0.8", "cache"), c.answeredBy("bare", "udp", "10.0.0.8", "cache")
		var others errgroup.Group
		others.Go(func() (err error) {
			for i := 0; i < 100 && err == nil; i++ {
				err = errors.Join(tcp.Exchange(), udp.Exchange())
				time.Sleep(10 * time.Millisecond)
			}
			return err
		})
		others.Go(func() error {
			if output, succeeded := c.Try(c.At("cache"), "ping", "-c50", "-i0.02", "-W20", "10.0.0.2"); !succeeded {
				return errors.New(output)
			}
			return nil
		})
		if output := c.Command(c.At("bare"), "ping", "-c50", "-i0.02", "-W20", local); strings.Count(output, "from "+local) != 50 {
			c.Error(output)
		}
		c.Must(others.Wait())
	})
	c.step("others reach the owner, or nobody", func(c cloud) {
		c.answeredBy("far", "tcp", local, "owner")
		c.answeredBy("cache", "tcp", local, "owner")
		if _, err := c.Probe(c.At("stranger"), "udp", local+":80", time.Second); err == nil {
			c.Error("another network reaches the local IP")
		}
	})
	c.step("a connection outlives the agent", func(c cloud) {
		probe := c.answeredBy("client", "tcp", local, "cache")
		c.Must(c.Here.L2.Stop(c.Deadline()))
		c.Must(c.Here.L2.Start(c.Deadline()))
		c.Must(c.Sync(c.Deadline()))
		c.Must(probe.Exchange())
	})
	if options.Firewall != model.NoFirewall {
		c.step("the server's rules apply", func(c cloud) {
			probe := c.answeredBy("client", "udp", local, "cache")
			c.Edit(func(f *topology.File) {
				f.SecurityGroup("servers").Rules[1].RemotePrefix.Prefix = netip.MustParsePrefix("10.0.0.2/32")
			})
			if probe.ExchangeWithin(time.Second) == nil {
				c.Error("the revoked connection still works")
			}
			c.answeredBy("bare", "udp", local, "cache")
		})
	}
	c.step("the address goes to its owner, and back", func(c cloud) {
		undo := c.Edit(func(f *topology.File) { f.Port("cache").LocalIPs = nil })
		c.Command(c.At("client"), "ip", "neigh", "flush", "all")
		probe := c.answeredBy("client", "udp", local, "owner")
		if options.Accelerate {
			c.wantFast(c.connect("udp", c.endpoint("client", c.FreshPort()), c.endpoint("owner", c.FreshPort())))
			c.Must(probe.Exchange())
		}
		undo()
		// The client still has the owner's MAC.
		c.answeredBy("client", "udp", local, "cache")
		if options.Accelerate {
			c.Must(probe.Exchange())
			c.Must(labtest.Equal(probe.Server, "cache:80"))
			c.Must(labtest.Equal(c.node1Port("cache").Reason, "a local IP leads to it"))
		}
	})
}
