//go:build e2e && guest

package neutron

import (
	"bytes"
	"cmp"
	"crypto/rand"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/extensions/security/rules"
	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/ports"
	"golang.org/x/sync/errgroup"

	"shunt/agent/model"
	"shunt/lab"
	"shunt/lab/labtest"
	"shunt/lab/labtest/controller"
)

// The virtual machine has this address, and sends back what it gets on probePort.
const (
	virtualMAC, virtualIP = "fa:16:3e:00:00:51", "10.1.0.51"
	savedVariable         = "SHUNT_SAVED_VM"
)

// initramfsScript makes that file in the current folder, for the kernel that is unpacked in $1.
const initramfsScript = `
mkdir -p root/bin
cp "$(command -v busybox)" root/bin
cp "$(find "$1" -type f -name 'vmlinuz*')" kernel
modprobe -d "$1" -S "$(ls "$1/lib/modules")" --show-depends -a virtio_pci virtio_net | awk '$1 == "insmod" && !seen[$2]++ {print NR + 100, $2}' |
	while read -r order module; do xz -dcf "$module" >"root/$order.ko"; done
cat >root/init <<END
#!/bin/busybox sh
/bin/busybox --install -s /bin
for module in /*.ko; do insmod \$module; done
ip address add ` + virtualIP + `/24 dev eth0 && ip link set eth0 mtu 1450 up && ip route add default via 10.1.0.1 && echo the VM is up
exec nc -ll -p $2 -e cat
END
chmod +x root/init
(cd root && find . | cpio -o -H newc --quiet) >initramfs`

// qemuCommand runs the virtual machine, with virtio-net on a tap.
func qemuCommand(folder, tap string, more ...string) []string {
	return append([]string{
		"qemu-system-x86_64", "-accel", "tcg", "-cpu", "Nehalem", "-m", "192", "-nodefaults", "-display", "none", "-serial", "stdio",
		"-kernel", folder + "/kernel", "-initrd", folder + "/initramfs", "-append", "console=ttyS0 quiet mitigations=off ipv6.disable=1",
		"-netdev", "tap,id=tap,script=no,downscript=no,ifname=" + tap, "-device", "virtio-net-pci,netdev=tap,romfile=,mac=" + virtualMAC,
	}, more...)
}

// saveVM boots the virtual machine on this machine, and returns a folder with its saved state. Inside the emulated
// machine that has the nodes, a boot would take over ten minutes.
func (s site) saveVM() (folder string) {
	s.Helper()
	folder = s.TempDir()
	kernel := strings.TrimSpace(string(labtest.Value(exec.CommandContext(s.Context(), guestScript, "--kernel").Output())(s)))
	empty := labtest.Value(s.controller.NewNamespace("a VM's first home"))(s)
	s.Shell(empty, `cd "$3"`+initramfsScript, kernel, fmt.Sprint(probePort), folder)
	qemu := labtest.Value(empty.Start("qemu", qemuCommand(folder, "tap0", "-monitor", "unix:"+folder+"/monitor,server,nowait")...))(s)
	defer qemu.Kill()
	s.AwaitThat("the VM has booted", func() error { return cmp.Or(qemu.Exited(), labtest.Contains(qemu.Log(), "the VM is up")) })
	monitor := labtest.Value(net.Dial("unix", folder+"/monitor"))(s)
	defer monitor.Close()
	labtest.Value(fmt.Fprintf(monitor, "migrate \"exec:cat >%s/state\"\nquit\n", folder))(s)
	labtest.Value(qemu.Wait(s.Deadline()))(s)
	return folder
}

// resumeVM plugs the saved virtual machine into a port as Nova does, with vhost-net.
func (s site) resumeVM(n *node, port *ports.Port, folder string) *lab.Process {
	s.Helper()
	tap := model.PortID(port.ID).TapDevice()
	s.Shell(n.Namespace, `modprobe vhost_net
		ip tuntap add "$1" mode tap vnet_hdr
		sysctl -w net.ipv6.conf."$1".disable_ipv6=1
		ip link set "$1" mtu 1450 up
		ovs-vsctl add-port br-int "$1" -- set Interface "$1" external_ids:iface-id="$2" external_ids:attached-mac="\"$3\""`,
		tap, port.ID, port.MACAddress)
	qemu := labtest.Value(n.Start("qemu", qemuCommand(folder, tap+",vhost=on,vhostforce=on", "-incoming", "exec:cat "+folder+"/state")...))(s)
	s.ShowLogOnFailure(qemu)
	return qemu
}

// echo sends random bytes, and expects them back.
func echo(conn net.Conn, size int, limit time.Duration) error {
	sent, received := make([]byte, size), make([]byte, size)
	_, _ = rand.Read(sent) // It never fails.
	if err := conn.SetDeadline(time.Now().Add(limit)); err != nil {
		return err
	}
	var both errgroup.Group
	both.Go(func() error { _, err := conn.Write(sent); return err })
	both.Go(func() error { _, err := io.ReadFull(conn, received); return err })
	return cmp.Or(both.Wait(), labtest.Equal(bytes.Equal(sent, received), true))
}

// The whole stack is a real server, the kernel datapath, and a virtual machine with virtio-net. That machine is emulated
// inside the emulated one that has the nodes.
func TestKernelWholeStack(t *testing.T) {
	s := newSite(t)
	if !controller.InGuest() {
		s.controller.RunInGuest(t, guestScript, savedVariable+"="+s.saveVM())
		return
	}
	s.Must(labtest.Equal(s.Datapath, model.KernelDatapath))
	const options = withL2Population + "[ovs]\novsdb_timeout = 60\n"
	compute, other := s.addNodeWith(options, shuntL2, shuntL3), s.addNodeWith(options, shuntL2)
	network, group := s.addNetwork(false, "10.1.0.0/24"), s.addGroup()
	revoke := s.allow(group, rules.CreateOpts{Protocol: rules.ProtocolTCP, PortRangeMin: probePort, PortRangeMax: probePort})
	s.addRouter(network)
	client := s.boot(other, network, s.addGroup())
	port := s.createPort(compute, network, ports.CreateOpts{
		MACAddress: virtualMAC, FixedIPs: []ports.IP{{IPAddress: virtualIP}}, SecurityGroups: &[]string{group},
	})
	floating := s.addFloatingIP(port.ID)
	s.awaitFloatingIPStatus(floating, "ACTIVE")
	qemu := s.resumeVM(compute, port, os.Getenv(savedVariable))
	s.awaitPortStatus(&vm{id: port.ID}, "ACTIVE")

	var open []net.Conn
	for from, to := range map[*lab.Namespace]string{client.Namespace: virtualIP, s.Outside: floating.ip.String()} {
		s.Log("from ", from.Name)
		var conn net.Conn
		s.AwaitThat("the VM answers", func() (err error) {
			conn, err = from.DialWith(t.Context(), &net.Dialer{Timeout: 5 * silence}, "tcp", net.JoinHostPort(to, fmt.Sprint(probePort)))
			return cmp.Or(qemu.Exited(), err)
		})
		defer conn.Close()
		s.awaitHits(compute, func() error { return echo(conn, 100, patience) })
		// Both ends send segments that are far larger than the MTU, and leave their checksums to the card.
		s.awaitHits(compute, func() error { return echo(conn, 128<<10, patience) })
		open = append(open, conn)
	}

	s.Log("the connections outlast a crash of each agent, and not their rule")
	s.crash(compute, shuntL2)
	s.crash(compute, shuntL3)
	for _, conn := range open {
		s.awaitHits(compute, func() error { return echo(conn, 100, patience) })
	}
	revoke()
	for _, conn := range open {
		s.AwaitThat("the connection is cut", func() error { return labtest.Equal(echo(conn, 100, 5*silence) != nil, true) })
	}
}
