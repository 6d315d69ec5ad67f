//go:build e2e

package traffic_test

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/mdlayher/ndp"
	"github.com/vishvananda/netlink"
	"golang.org/x/net/ipv6"

	"shunt/agent/model"
	"shunt/lab"
)

const routerKillScripts = lab.StateDir + "/kill"

// pid returns the process in a daemon's pidfile, or "" if that is not such a daemon.
func (r *routerLab) pid(daemon string) string {
	text, _ := os.ReadFile(r.Here.Path(lab.StateDir + "/external/pids/r1.pid." + daemon))
	pid := strings.TrimSpace(string(text))
	if commandLine, _ := os.ReadFile(r.Here.Path("/proc/" + pid + "/cmdline")); pid == "" || !strings.Contains(string(commandLine), daemon) {
		return ""
	}
	return pid
}

// solicit returns what the router advertises to a VM, in words.
func (r *routerLab) solicit(vm *lab.VM) (string, error) {
	link, err := vm.Link(lab.GuestNIC)
	r.Must(err)
	conn, err := vm.ListenPacket("ip6:ipv6-icmp", "::")
	r.Must(err)
	defer conn.Close()
	r.Must(ipv6.NewPacketConn(conn).SetMulticastHopLimit(ndp.HopLimit))
	solicitation, err := ndp.MarshalMessage(&ndp.RouterSolicitation{})
	r.Must(err)
	if _, err := conn.WriteTo(solicitation, &net.IPAddr{IP: net.IPv6linklocalallrouters, Zone: fmt.Sprint(link.Attrs().Index)}); err != nil {
		return "", err
	}
	r.Must(conn.SetDeadline(time.Now().Add(time.Second)))
	for buffer := make([]byte, 1500); ; {
		n, _, err := conn.ReadFrom(buffer)
		if err != nil {
			return "", err
		}
		message, _ := ndp.ParseMessage(buffer[:n])
		advertisement, ok := message.(*ndp.RouterAdvertisement)
		if !ok {
			continue
		}
		words := []string{fmt.Sprintf("managed=%t other=%t", advertisement.ManagedConfiguration, advertisement.OtherConfiguration)}
		for _, option := range advertisement.Options {
			switch option := option.(type) {
			case *ndp.PrefixInformation:
				words = append(words, fmt.Sprintf("prefix=%s autonomous=%t", option.Prefix, option.AutonomousAddressConfiguration))
			case *ndp.RecursiveDNSServer:
				words = append(words, fmt.Sprint("dns=", option.Servers))
			case *ndp.MTU:
				words = append(words, fmt.Sprint("mtu=", option.MTU))
			}
		}
		slices.Sort(words)
		return strings.Join(words, " "), nil
	}
}

func (r *routerLab) advertisements() {
	vm, pid := r.VM("green2"), r.pid("radvd")
	port := r.router().Interface("green")
	for _, test := range []struct {
		mode        model.RAMode
		nameservers []netip.Addr
		want        string
	}{
		{model.RAStateful, nil, "managed=true other=false mtu=1450 prefix=fd00:2:: autonomous=false"},
		{model.RAStateless, nil, "managed=false other=true mtu=1450 prefix=fd00:2:: autonomous=true"},
		{model.RASLAAC, []netip.Addr{netip.MustParseAddr("fd00::53")}, "dns=[fd00::53] managed=false other=false mtu=1450 prefix=fd00:2:: autonomous=true"},
	} {
		port.RAMode, port.Nameservers = test.mode, test.nameservers
		r.Reapply()
		r.Await(func() error {
			if got, err := r.solicit(vm); got != test.want {
				return errors.Join(err, fmt.Errorf("%s: advertised %q, want %q", test.mode, got, test.want))
			}
			return nil
		})
	}
	if now := r.pid("radvd"); now != pid || pid == "" {
		r.Errorf("radvd was process %q and is %q, but should have been reloaded", pid, now)
	}
	const configured = "fd00:2::f816:3eff:fe00:20b"
	r.reaches("near", "tcp", configured, "green2", "fd00:1::10")
	// The VM would go on choosing that address as its source.
	link, err := vm.Link(lab.GuestNIC)
	r.Must(err)
	r.Must(vm.Sysctl("net/ipv6/conf/"+lab.GuestNIC+"/autoconf", "0"))
	address, err := netlink.ParseAddr(configured + "/64")
	r.Must(err)
	r.Must(vm.Netlink.AddrDel(link, address))
}

// askMetadata calls the proxy on its own port, from inside the router, and returns what the metadata agent was told.
func (r *routerLab) askMetadata() (string, error) {
	conn, err := r.namespace().Dial(r.Deadline(), "tcp", "127.0.0.1:9697")
	if err != nil {
		return "", err
	}
	defer conn.Close()
	r.Must(conn.SetDeadline(time.Now().Add(30 * time.Second)))
	if _, err := io.WriteString(conn, "GET /latest HTTP/1.1\r\nHost: metadata\r\nX-Neutron-Router-ID: forged\r\nX-Neutron-Network-ID: forged\r\n\r\n"); err != nil {
		return "", err
	}
	response, err := http.ReadResponse(bufio.NewReader(conn), nil)
	if err != nil {
		return "", err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	return string(body), err
}

// expectMetadata checks that the proxy reaches the metadata agent.
func (r *routerLab) expectMetadata() { r.withMetadata(func() {}) }

// withMetadata stands in for the metadata agent, and calls use once the proxy reaches it.
func (r *routerLab) withMetadata(use func()) {
	r.Helper()
	listener, err := net.Listen("unix", r.Here.Path(lab.StateDir+"/metadata_proxy"))
	r.Must(err)
	server := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		header := request.Header
		fmt.Fprint(w, request.URL, header["X-Neutron-Router-Id"], header["X-Neutron-Network-Id"], header["X-Forwarded-For"])
	})}
	go func() { _ = server.Serve(listener) }()
	defer server.Close()
	// A redirected request has this mark. Giving it to the router's own lets the test keep off the metadata address.
	mark := []string{"OUTPUT", "-t", "mangle", "-o", "lo", "-p", "tcp", "--dport", "9697", "-j", "MARK", "--set-xmark", "0x1/0xffff"}
	r.inside(append([]string{"iptables", "-A"}, mark...)...)
	defer r.inside(append([]string{"iptables", "-D"}, mark...)...)
	r.Await(func() error {
		if got, err := r.askMetadata(); !strings.HasPrefix(got, "/latest [r1] [] [") || !strings.HasSuffix(got, "127.0.0.1]") {
			return errors.Join(err, fmt.Errorf("the metadata agent got %q", got))
		}
		return nil
	})
	use()
}

func (r *routerLab) metadataRateLimit() {
	r.Cleanup(func() { r.restart(func() {}) })
	r.configure("[metadata_rate_limiting]\nrate_limit_enabled = true\nbase_window_duration = 3600\nbase_query_rate_limit = 4")
	r.restart(func() {})
	r.withMetadata(func() {
		for request := 2; request <= 6; request++ {
			if got, err := r.askMetadata(); err != nil || strings.Contains(got, "429") != (request > 4) {
				r.Errorf("request %d got %q (%v)", request, got, err)
			}
		}
	})
}

func (r *routerLab) metadataProxy() {
	r.expectMetadata()
	const request = " -i qr-+ -p tcp -m tcp --dport 80 -j "
	r.expectText("rules", r.inside("sh", "-c", "iptables-save; ip6tables-save"), true,
		"-A neutron-l3-agent-PREROUTING -d 169.254.169.254/32"+request+"REDIRECT --to-ports 9697\n",
		"-A neutron-l3-agent-PREROUTING -d 169.254.169.254/32"+request+"MARK --set-xmark 0x1/0xffff\n",
		"-A neutron-l3-agent-PREROUTING -d fe80::a9fe:a9fe/128"+request+"REDIRECT --to-ports 9697\n")

	// The router itself can be reached, but not on the proxy's port.
	control, err := r.namespace().Listen("tcp", ":9698")
	r.Must(err)
	defer control.Close()
	for from, address := range map[string]string{"near": "10.1.0.1", "outside": "203.0.113.2"} {
		connect := func(port string, limit time.Duration) error {
			conn, err := r.At(from).DialWith(r.Deadline(), &net.Dialer{Timeout: limit}, "tcp", address+":"+port)
			if err != nil {
				return err
			}
			return conn.Close()
		}
		r.Await(func() error { return connect("9698", 2*time.Second) })
		if connect("9697", routerSilence) == nil {
			r.Errorf("%s reaches the proxy's port directly", from)
		}
	}
}

func (r *routerLab) respawn() {
	for _, daemon := range []string{"haproxy", "radvd"} {
		old := r.pid(daemon)
		r.Exec("sh", "-c", `kill -9 "$0"`, old)
		r.Await(func() error {
			if pid := r.pid(daemon); pid == "" || pid == old {
				return fmt.Errorf("%s has not been started again", daemon)
			}
			return nil
		})
	}
	r.expectMetadata()
}

func (r *routerLab) killScripts() {
	const record = lab.StateDir + "/signals"
	for _, daemon := range []string{"haproxy", "radvd"} {
		script := routerKillScripts + "/" + daemon + "-kill"
		r.Must(r.Here.WriteFile(script, "#!/bin/sh\necho "+daemon+` "$PROCESS_TAG" "$@" >>`+record+"\nkill -\"$1\" \"$2\"\n"))
		r.Must(os.Chmod(r.Here.Path(script), 0o755))
	}
	defer os.RemoveAll(r.Here.Path(routerKillScripts))
	want := fmt.Sprintf("radvd radvd-r1 HUP %s\nhaproxy haproxy-r1 15 %s\nradvd radvd-r1 9 %[1]s\n", r.pid("radvd"), r.pid("haproxy"))
	r.router().Interface("green").RAMode = model.RAStateful
	r.Reapply()
	r.Topology.Routers = nil
	r.Reapply()
	if got, err := os.ReadFile(r.Here.Path(record)); string(got) != want {
		r.Errorf("the scripts were called with %q (%v), want %q", got, err, want)
	}
	r.expectNoRouter()
}
