//go:build e2e

package neutron

import (
	"bufio"
	"cmp"
	"context"
	"crypto/hmac"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"maps"
	"net"
	"net/http"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/extensions/agents"
	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/ports"

	"shunt/agent/admin"
	"shunt/agent/model"
	"shunt/lab"
	"shunt/lab/labtest"
	"shunt/lab/labtest/controller"
)

const (
	sharedSecret   = "between-nova-and-neutron"
	withNova       = "[DEFAULT]\nmetadata_proxy_shared_secret = " + sharedSecret + "\n"
	withDomain     = "[DEFAULT]\ndns_domain = " + controller.Domain + "\n"
	metadataSocket = lab.StateDir + "/metadata_proxy"
)

var (
	shuntDHCP     = program{binary: stockDHCP.binary, shunt: admin.DHCP, options: quickHeartbeats}
	stockMetadata = program{binary: "neutron-metadata-agent", options: withNova}
	shuntMetadata = program{binary: stockMetadata.binary, shunt: admin.Metadata, options: quickHeartbeats + withNova}
)

// dhcpClients returns those that the release's Debian has. BusyBox has one for IPv6 from 2025.1 on, and ISC's is gone
// after that.
func dhcpClients() (ipv4, stateful, stateless []lab.DHCPClient) {
	const lastWithDhclient = 26
	ipv4 = []lab.DHCPClient{lab.Udhcpc}
	if controller.Release() != controller.Zed {
		stateful, stateless = []lab.DHCPClient{lab.Udhcpc6}, []lab.DHCPClient{lab.Udhcpc6Stateless}
	}
	if controller.Release() <= lastWithDhclient {
		return append(ipv4, lab.Dhclient), append(stateful, lab.Dhclient6), append(stateless, lab.Dhclient6Stateless)
	}
	return ipv4, stateful, stateless
}

// create posts a resource, and returns its ID.
func (s site) create(kind string, resource fields) string {
	s.Helper()
	var reply map[string]struct{ ID string }
	s.request(http.MethodPost, kind+"s", fields{kind: resource}, &reply)
	return reply[kind].ID
}

// addSubnet gives a network a subnet with DHCP.
func (s site) addSubnet(n *network, cidr string, more fields) string {
	s.Helper()
	subnet := fields{"network_id": n.id, "cidr": cidr, "ip_version": model.FamilyOf(netip.MustParsePrefix(cidr).Addr())}
	maps.Copy(subnet, more)
	n.subnets = append(n.subnets, s.create("subnet", subnet))
	return n.subnets[len(n.subnets)-1]
}

// attachRouter puts a router that no agent hosts on a network's first subnet.
func (s site) attachRouter(n *network) string {
	s.Helper()
	router := s.create("router", fields{})
	s.request(http.MethodPut, "routers/"+router+"/add_router_interface", fields{"subnet_id": n.subnets[0]}, nil)
	return router
}

func dhcpOption(version int, name, value string) fields {
	return fields{"ip_version": version, "opt_name": name, "opt_value": value}
}

func (s site) dhcpAgentID(n *node) string {
	s.Helper()
	return labtest.Value(s.agentID(n, stockDHCP))(s)
}

func (s site) scheduleDHCP(network *network, n *node) {
	s.Helper()
	s.Must(agents.ScheduleDHCPNetwork(s.Context(), s.api, s.dhcpAgentID(n), agents.ScheduleDHCPNetworkOpts{NetworkID: network.id}).ExtractErr())
	if !announcesScheduling() {
		s.request(http.MethodPut, "networks/"+network.id, fields{"network": fields{"description": n.Name}}, nil)
	}
}

// announcesScheduling is false for the release whose server tells no DHCP agent that it has got or lost a network.
func announcesScheduling() bool { return controller.Release() != 29 }

func (s site) dhcpPorts(network *network) []ports.Port {
	s.Helper()
	var reply struct{ Ports []ports.Port }
	s.request(http.MethodGet, "ports?device_owner=network:dhcp&network_id="+network.id, nil, &reply)
	return reply.Ports
}

// awaitServed waits until Shunt's DHCP agent is in sync, and serves a network with that many addresses. With none, it
// must have dropped the network.
func (s site) awaitServed(n *node, network *network, addresses int) (served admin.DHCPNetwork) {
	s.Helper()
	s.AwaitThat("the DHCP agent has followed", func() error {
		status, err := n.DHCPStatus(s.Context())
		served = admin.DHCPNetwork{}
		if i := slices.IndexFunc(status.Networks, func(n admin.DHCPNetwork) bool { return string(n.ID) == network.id }); i >= 0 {
			served = status.Networks[i]
		}
		if err == nil && (!status.Sync.InSync || len(served.Addresses) != addresses || addresses > 0 && served.State != admin.NetworkUp) {
			err = fmt.Errorf("%+v", status)
		}
		return err
	})
	return served
}

// bootInstance is boot with an instance's ID and further fields. The VM has no address.
func (s site) bootInstance(n *node, network *network, instance string, more fields) *vm {
	s.Helper()
	return s.plugWhenServed(n, network, s.createInstancePort(n, network, instance, more))
}

// plugWhenServed returns once the port is ACTIVE. Neutron 29.0.0 leaves it DOWN if the DHCP agent and the L2 agent
// report it at the same moment.
func (s site) plugWhenServed(n *node, network *network, port *ports.Port) *vm {
	s.Helper()
	s.AwaitThat("the server waits for no DHCP agent", func() error { return labtest.Equal(strings.Contains(s.blocks(port.ID), "DHCP"), false) })
	v := s.plug(n, network, port)
	s.awaitPortStatus(v, "ACTIVE")
	return v
}

// blocks returns the agents that the server waits for before it makes a port ACTIVE.
func (s site) blocks(port string) string {
	return labtest.Value(s.controller.SQL(s.Context(), "select entity from provisioningblocks join ports using (standard_attr_id) where id = '"+port+"'"))(s)
}

func (s site) createInstancePort(n *node, network *network, instance string, more fields) *ports.Port {
	s.Helper()
	port := fields{"network_id": network.id, "device_owner": "compute:nova", "device_id": instance, "binding:host_id": n.Name}
	maps.Copy(port, more)
	var reply struct{ Port *ports.Port }
	s.request(http.MethodPost, "ports", fields{"port": port}, &reply)
	return reply.Port
}

func at(address netip.Addr) fields { return fields{"fixed_ips": []fields{{"ip_address": address}}} }

func (s site) askDHCP(v *vm, client lab.DHCPClient) lab.Lease {
	s.Helper()
	return labtest.Value(v.AskDHCP(s.Deadline(), client))(s)
}

// resolver asks one name server, from the VM.
func (v *vm) resolver(server netip.Addr) *net.Resolver {
	return &net.Resolver{PreferGo: true, Dial: func(ctx context.Context, network, _ string) (net.Conn, error) {
		return v.Dial(ctx, network, netip.AddrPortFrom(server, 53).String())
	}}
}

// dhcpFile returns a file of a network's only dnsmasq, or "".
func (n *node) dhcpFile(network *network, name string) string {
	text, _ := os.ReadFile(n.Path(filepath.Join(lab.StateDir, "dhcp", network.id, name)))
	return string(text)
}

// addNova stands in for Nova's metadata service, where the node's agent expects it by default. It refuses a wrong
// signature as Nova does, and otherwise says whom it takes the guest for.
func (s site) addNova(n *node) {
	s.Helper()
	server := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		instance := r.Header.Get("X-Instance-ID")
		signature := hmac.New(sha256.New, []byte(sharedSecret))
		signature.Write([]byte(instance))
		if r.Header.Get("X-Instance-ID-Signature") != fmt.Sprintf("%x", signature.Sum(nil)) {
			w.WriteHeader(http.StatusForbidden)
			return
		}
		w.Header().Set("Content-Type", "text/plain; charset=UTF-8")
		fmt.Fprint(w, instance, " of ", r.Header.Get("X-Tenant-ID"))
		if r.Method == http.MethodPost {
			body, _ := io.ReadAll(r.Body) // What is missing shows in the answer.
			fmt.Fprintf(w, " POST %s %s %s", r.RequestURI, r.Header.Get("X-Forwarded-For"), body)
		}
	})}
	listener := labtest.Value(n.Listen("tcp", "127.0.0.1:8775"))(s)
	go func() { _ = server.Serve(listener) }()
	s.Cleanup(func() { _ = server.Close() })
}

// askMetadata sends one request with further header lines, and returns the answer's body, or else its status.
func askMetadata(conn net.Conn, headers ...string) (string, error) {
	defer conn.Close()
	request := strings.Join(append([]string{"GET /latest/meta-data/instance-id HTTP/1.1", "Host: metadata"}, headers...), "\r\n") + "\r\n\r\n"
	_, err := io.WriteString(conn, request)
	if err = cmp.Or(err, conn.SetDeadline(time.Now().Add(patience))); err != nil {
		return "", err
	}
	response, err := http.ReadResponse(bufio.NewReader(conn), nil)
	if err != nil {
		return "", err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	if response.StatusCode != http.StatusOK {
		return response.Status, err
	}
	return string(body), err
}

// askAgent calls the metadata agent on its socket, as the proxy of a "Network" or a "Router" does.
func (n *node) askAgent(ctx context.Context, kind, id string, guest netip.Addr) (string, error) {
	conn, err := new(net.Dialer).DialContext(ctx, "unix", n.Path(metadataSocket))
	if err != nil {
		return "", err
	}
	return askMetadata(conn, "X-Neutron-"+kind+"-ID: "+id, "X-Forwarded-For: "+guest.String())
}

// isInstance is a check of an answer of addNova's.
func isInstance(answer string, err error) func(instance string) error {
	return func(instance string) error {
		return errors.Join(err, labtest.Matches(answer, "^"+instance+" of .+$"))
	}
}
