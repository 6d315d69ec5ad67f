package lab

import "errors"

// Reboot gives a hybrid-plugged VM on taps a new tap, as a hypervisor does that starts it again. Its Linux bridge and
// its port in OVS stay.
func (vm *VM) Reboot() error {
	if !vm.Hybrid || vm.relay == nil {
		return errors.New("only a hybrid-plugged VM on taps can be rebooted")
	}
	vm.relay.close()
	if err := vm.connect(); err != nil {
		return err
	}
	return errors.Join(vm.configure(), vm.Node.enslave(vm.Device, vm.LinuxBridge()))
}
