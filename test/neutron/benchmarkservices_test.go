//go:build e2e

package neutron

import (
	"cmp"
	"errors"
	"fmt"
	"net/http"
	"net/netip"
	"regexp"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"shunt/agent/admin"
	"shunt/lab"
	"shunt/lab/labtest"
)

const (
	// alternations is how often the two kinds of agent take turns, so that both meet the same load on the machine.
	alternations = 3

	restartedNetworks = 50
	// stockReporting is how often the stock DHCP agent reports ports as ready.
	stockReporting = 200 * time.Millisecond

	// Each of the guests makes its requests one after the other, as cloud-init does. Some boot at the same time.
	bootingGuests, guestsAtOnce, requestsOfAGuest = 16, 4, 20
)

// Shunt's agents send heartbeats at the default interval here, as the stock ones do.
var (
	benchedDHCP     = program{binary: stockDHCP.binary, shunt: admin.DHCP}
	benchedMetadata = program{binary: stockMetadata.binary, shunt: admin.Metadata, options: withNova}
)

// The database notes when a port begins and ends to wait for the DHCP agent.
const recordDHCPBlocks = `create table dhcp_blocks (port bigint, at bigint);
create trigger note_block after insert on provisioningblocks for each row
	insert into dhcp_blocks select new.standard_attr_id, unix_timestamp(sysdate(6)) * 1000000 from dual where new.entity = 'DHCP';
create trigger note_unblock after delete on provisioningblocks for each row
	insert into dhcp_blocks select old.standard_attr_id, unix_timestamp(sysdate(6)) * 1000000 from dual where old.entity = 'DHCP'`

// dhcpNode has networks with a subnet each. Shunt's L2 agent serves both kinds of DHCP agent.
type dhcpNode struct {
	stopwatch
	networks []*network
}

func (s site) compareDHCP(l2 program) []comparison {
	labtest.Value(s.controller.SQL(s.Context(), recordDHCPBlocks))(s)
	n := s.addNode(true, l2, benchedDHCP)
	d := dhcpNode{stopwatch: stopwatch{s, n, []*lab.Process{n.running[l2]}}}
	for i := range restartedNetworks {
		d.networks = append(d.networks, s.addNetwork(true, fmt.Sprintf("10.3.%d.0/24", i)))
		s.scheduleDHCP(d.networks[i], n)
	}
	d.inSync(benchedDHCP)
	s.Must(lab.Poll(s.Context(), time.Second, longPatience, func() error {
		active := labtest.Value(s.controller.SQL(s.Context(), "select count(*) from ports where device_owner = 'network:dhcp' and status = 'ACTIVE'"))(s)
		return labtest.Equal(active, fmt.Sprintln(restartedNetworks))
	}))
	s.stopWithHelpers(d.stopwatch, benchedDHCP)
	var stock, shunt dhcpFigures
	for range alternations {
		d.measure(stockDHCP, &stock)
		d.measure(benchedDHCP, &shunt)
	}
	return []comparison{
		compareTimes("dhcp-restart", median(stock.restarts), median(shunt.restarts)),
		compareTimes("dhcp-port", median(stock.ports), median(shunt.ports)),
		compareMemory("dhcp-memory", slices.Max(stock.mib), slices.Max(shunt.mib)),
	}
}

type dhcpFigures struct {
	restarts, ports []lap
	mib             []float64
}

// measure starts an agent on the daemons that the other kind has left running. To either, that is a restart.
func (d dhcpNode) measure(agent program, figures *dhcpFigures) {
	figures.restarts = append(figures.restarts, d.time(func() time.Time {
		d.start(d.node, agent)
		return d.inSync(agent)
	}))
	d.timePort(0) // The agent may still be reporting what it has found.
	for i := range time.Duration(singlePorts) {
		// The pauses spread the ports over the stock agent's round.
		figures.ports = append(figures.ports, d.timePort(i*stockReporting/singlePorts))
	}
	time.Sleep(settling)
	figures.mib = append(figures.mib, d.usage().MiB)
	d.stopWithHelpers(d.stopwatch, agent)
	d.Logf("%s %s: the restarts so far: %.3v", agent.binary, agent.shunt, figures.restarts)
}

var stockDHCPInSync = regexp.MustCompile(`(\d{4}-\d\d-\d\d [\d:.]+) .*Synchronizing state complete`)

// inSync returns when the agent had been through all networks.
func (d dhcpNode) inSync(agent program) (at time.Time) {
	process, pace := d.node.running[agent], 20*time.Millisecond
	if agent.shunt == "" {
		pace = time.Second
	}
	d.Must(lab.Poll(d.Context(), pace, longPatience, func() error {
		if agent.shunt != "" {
			status, err := d.node.DHCPStatus(d.Context())
			up := slices.DeleteFunc(status.Networks, func(n admin.DHCPNetwork) bool { return n.State != admin.NetworkUp })
			at = time.Now()
			return cmp.Or(process.Exited(), err, labtest.Equal(status.Sync.InSync, true), labtest.Equal(len(up), restartedNetworks))
		}
		match := stockDHCPInSync.FindStringSubmatch(process.Log())
		if match == nil {
			return cmp.Or(process.Exited(), errors.New("the stock agent is not in sync"))
		}
		at = labtest.Value(time.ParseInLocation(time.DateTime, match[1], time.Local))(d)
		return nil
	}))
	return at
}

// timePort takes the time from the transaction that creates a port until the server has heard that it is ready.
func (d dhcpNode) timePort(pause time.Duration) lap {
	d.awaitIdleServer()
	time.Sleep(pause)
	before, asked := d.usage(), time.Now()
	port := d.createInstancePort(d.node, d.networks[0], "vm", nil)
	request := [2]int64{asked.UnixNano(), time.Now().UnixNano()}
	d.awaitIdleServer()
	var notes int
	var created, ready int64
	d.Must(lab.Poll(d.Context(), 300*time.Millisecond, longPatience, func() error {
		query := "select count(*), min(at), max(at) from dhcp_blocks join ports on standard_attr_id = port where id = '" + port.ID + "'"
		labtest.Value(fmt.Sscan(labtest.Value(d.controller.SQL(d.Context(), query))(d), &notes, &created, &ready))(d)
		return labtest.Equal(notes, 2)
	}))
	start, end := time.UnixMicro(created), time.UnixMicro(ready)
	return lap{end.Sub(start).Seconds(), d.serving(start, end, request).Seconds(), (d.usage().CPU - before.CPU).Seconds()}
}

func (s site) compareMetadata(l2 program) []comparison {
	n := s.addNode(true, l2)
	s.addNova(n)
	watch := stopwatch{s, n, []*lab.Process{n.running[l2]}}
	boots, mib := map[program][]lap{}, map[program]float64{}
	for range alternations {
		for _, agent := range []program{stockMetadata, benchedMetadata} {
			took, used := watch.measureMetadata(agent)
			boots[agent], mib[agent] = append(boots[agent], took), max(mib[agent], used)
		}
	}
	stock, shunt := median(boots[stockMetadata]), median(boots[benchedMetadata])
	rate := compareTimes("metadata-rate", stock, shunt)
	const requests = bootingGuests * requestsOfAGuest
	rate.Stock, rate.Shunt, rate.Unit = rounded(requests/stock.wall), rounded(requests/shunt.wall), "1/s"
	return []comparison{rate, compareMemory("metadata-memory", mib[stockMetadata], mib[benchedMetadata])}
}

// measureMetadata has guests that the agent has never heard from ask through a network's proxy.
func (w stopwatch) measureMetadata(agent program) (boots lap, mib float64) {
	w.start(w.node, agent)
	if agent.shunt != "" {
		w.awaitSync(w.node, agent)
	}
	network := w.addNetwork(false, "10.4.0.0/24")
	var specs []fields
	for i := range bootingGuests + 1 {
		specs = append(specs, fields{"network_id": network.id, "device_id": fmt.Sprint("vm", i), "fixed_ips": []fields{{"ip_address": guestAddress(i)}}})
	}
	w.request(http.MethodPost, "ports", fields{"ports": specs}, nil)
	ask := func(guest int) error {
		return isInstance(w.node.askAgent(w.Context(), "Network", network.id, guestAddress(guest)))(fmt.Sprint("vm", guest))
	}
	// One more guest has the agent and the server load their code.
	w.Await(func() error { return ask(bootingGuests) })
	boots = w.time(func() time.Time {
		var group errgroup.Group
		group.SetLimit(guestsAtOnce)
		for guest := range bootingGuests {
			group.Go(func() (err error) {
				for i := 0; i < requestsOfAGuest && err == nil; i++ {
					err = ask(guest)
				}
				return err
			})
		}
		w.Must(group.Wait())
		return time.Now()
	})
	time.Sleep(settling)
	mib = w.usage().MiB
	w.stopWithHelpers(w, agent)
	w.Logf("%s %s: %+v and %.1f MiB", agent.binary, agent.shunt, boots, mib)
	return boots, mib
}

func guestAddress(guest int) netip.Addr { return netip.AddrFrom4([4]byte{10, 4, 0, byte(10 + guest)}) }
