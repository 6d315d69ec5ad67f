package demo

import (
	"context"
	"fmt"
	"net/netip"

	"github.com/insomniacslk/dhcp/dhcpv4/nclient4"

	"shunt/lab"
)

// useDHCP gives a VM the address and the default route that its node offers. The client is in this process, so that the
// demo needs no further program.
func useDHCP(ctx context.Context, vm *lab.VM) error {
	var client *nclient4.Client
	if err := vm.Do(func() (err error) { client, err = nclient4.New(lab.GuestNIC); return err }); err != nil {
		return fmt.Errorf("start the DHCP client of %s: %w", vm.Name, err)
	}
	defer client.Close()
	lease, err := client.Request(ctx)
	if err != nil {
		return fmt.Errorf("get a lease for %s: %w", vm.Name, err)
	}
	bits, _ := lease.ACK.SubnetMask().Size()
	address, _ := netip.AddrFromSlice(lease.ACK.YourIPAddr.To4()) // A message always has one.
	vm.Addresses = []netip.Prefix{netip.PrefixFrom(address, bits)}
	if err := vm.AddAddress(lab.GuestNIC, vm.Addresses...); err != nil {
		return err
	}
	for _, router := range lease.ACK.Router() {
		gateway, _ := netip.AddrFromSlice(router.To4())
		if err := vm.AddRoute(netip.PrefixFrom(gateway, 0).Masked(), gateway); err != nil {
			return err
		}
	}
	return nil
}
