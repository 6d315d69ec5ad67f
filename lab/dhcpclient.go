package lab

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"regexp"
	"slices"
	"strings"

	"shunt/agent/admin"
	"shunt/agent/model"
)

// Lease is what a DHCP client was told, by the client's own names for the options.
type Lease map[string]string

// DHCPClient is a program, in one of its modes.
type DHCPClient string

// The clients.
const (
	// Udhcpc is BusyBox's. It says "ip", "router" and "dns".
	Udhcpc DHCPClient = "udhcpc"
	// Udhcpc6 asks for an address, and Udhcpc6Stateless only for options. Debian 12 lacks them.
	Udhcpc6          DHCPClient = "udhcpc6"
	Udhcpc6Stateless DHCPClient = "udhcpc6 -l"
	// Dhclient is ISC's. It says "ip_address", "routers" and "domain_name_servers".
	Dhclient DHCPClient = "dhclient -4"
	// Dhclient6 and Dhclient6Stateless are as those of BusyBox.
	Dhclient6          DHCPClient = "dhclient -6"
	Dhclient6Stateless DHCPClient = "dhclient -6 -S"
)

// clientScript shows what the client has been told, and acts on none of it.
const clientScript = `#!/bin/sh
case ${1:-$reason} in bound | renew | BOUND* | RE*) env && echo done= ;; esac
`

const dhclientConfig = `option classless-routes code 121 = array of unsigned integer 8;
option windows-routes code 249 = array of unsigned integer 8;
option dhcp6.bootfile-url code 59 = text;
request subnet-mask, broadcast-address, routers, domain-name, domain-name-servers, host-name, interface-mtu, ntp-servers,
	classless-routes, windows-routes, tftp-server-name, bootfile-name,
	dhcp6.name-servers, dhcp6.domain-search, dhcp6.fqdn, dhcp6.bootfile-url;
initial-interval 1;
backoff-cutoff 2;
`

// AskDHCP runs a client until it has an answer, and leaves the VM as it is. dhclient remembers the VM's last lease, and
// asks for that again. Udhcpc6 has a new IAID each time, and so is another client to a server that keeps leases.
func (vm *VM) AskDHCP(ctx context.Context, client DHCPClient) (Lease, error) {
	files := StateDir + "/dhcp-clients/" + string(vm.Port)
	if err := vm.writeClientFiles(files); err != nil {
		return nil, err
	}
	process, err := vm.Start(string(client), client.command(files)...)
	if err != nil {
		return nil, err
	}
	defer process.Kill()
	var lease Lease
	err = Await(ctx, func() error {
		exited := process.Exited()
		told, _, done := strings.Cut(process.Log(), "\ndone=")
		if !done {
			return cmp.Or(exited, fmt.Errorf("%s has no answer:\n%s", process, lastLines(told, 5)))
		}
		lease = parseLease(told, client)
		return nil
	})
	return lease, err
}

func (c DHCPClient) inBusyBox() bool { return strings.HasPrefix(string(c), string(Udhcpc)) }

// command takes the start of the names of the client's files.
func (c DHCPClient) command(files string) []string {
	program := strings.Fields(string(c))
	if !c.inBusyBox() {
		return append(program, "-d", "-q", "--no-pid", "-cf", files+".conf", "-lf", files+strings.Join(program, ""), "-sf", files+".sh", GuestNIC)
	}
	options := "-R -O dns -O search -O fqdn -O bootfile_url"
	if c == Udhcpc {
		options = "-O mtu -O staticroutes -O msstaticroutes -O tftp -O bootfile"
	}
	return slices.Concat([]string{"busybox"}, program, strings.Fields(options), []string{"-f", "-T", "1", "-A", "1", "-i", GuestNIC, "-s", files + ".sh"})
}

func (vm *VM) writeClientFiles(files string) error {
	if err := errors.Join(vm.Node.WriteFile(files+".conf", dhclientConfig), vm.Node.WriteFile(files+".sh", clientScript)); err != nil {
		return err
	}
	return os.Chmod(vm.Node.Path(files+".sh"), 0o755)
}

var (
	udhcpcVariable   = regexp.MustCompile(`(?m)^([a-z0-9_]+)=(.*)$`)
	dhclientVariable = regexp.MustCompile(`(?m)^new_(\w+)=(.*)$`)
)

func parseLease(environment string, client DHCPClient) Lease {
	variable := dhclientVariable
	if client.inBusyBox() {
		variable = udhcpcVariable
	}
	lease := Lease{}
	for _, match := range variable.FindAllStringSubmatch(environment, -1) {
		lease[match[1]] = match[2]
	}
	return lease
}

// UseDHCP gives the VM the IPv4 address and the default route that it is offered. It takes no other route, so none to the
// metadata address.
func (vm *VM) UseDHCP(ctx context.Context) error {
	lease, err := vm.AskDHCP(ctx, Udhcpc)
	if err != nil {
		return err
	}
	address, err := netip.ParsePrefix(lease["ip"] + "/" + lease["mask"])
	if err != nil {
		return fmt.Errorf("read the lease of %s: %w", vm.Name, err)
	}
	vm.Addresses = append([]netip.Prefix{address}, vm.Addresses...)
	if err := vm.AddAddress(GuestNIC, address); err != nil || lease["router"] == "" {
		return err
	}
	gateway, err := netip.ParseAddr(lease["router"])
	if err != nil {
		return fmt.Errorf("read the lease of %s: %w", vm.Name, err)
	}
	return vm.AddRoute(netip.PrefixFrom(gateway, 0).Masked(), gateway)
}

// DHCPStatus asks the node's DHCP agent for its status.
func (h *Host) DHCPStatus(ctx context.Context) (admin.DHCPStatus, error) {
	return admin.Query[admin.DHCPStatus](ctx, h.Path(model.DefaultRunDir), admin.DHCP)
}

// MetadataStatus asks the node's metadata agent for its status.
func (h *Host) MetadataStatus(ctx context.Context) (admin.MetadataStatus, error) {
	return admin.Query[admin.MetadataStatus](ctx, h.Path(model.DefaultRunDir), admin.Metadata)
}
