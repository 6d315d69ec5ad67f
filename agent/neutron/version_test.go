package neutron

import "testing"

func TestVersions(t *testing.T) {
	type outcome struct{ Readable, Polled bool }
	for version, want := range map[string]outcome{
		"1.7": {Readable: true}, "1.10": {Readable: true}, "1.12": {Readable: true, Polled: true},
		"1.6": {}, "2.7": {}, "": {},
	} {
		l := &link{log: quiet}
		err := l.checkVersion(portResource, version)
		expect(t, version, outcome{err == nil, len(l.unknownVersions) > 0}, want)
	}
}

func TestPushInTwoVersionsIsOneChange(t *testing.T) {
	n := newNode(t)
	n.ask(portQuery)(vmWith(1, nil))
	disabled, later := fields{"admin_state_up": false, "status": "DOWN"}, fields{"admin_state_up": false, "status": "DOWN", "hints": fields{"a": 1}}
	n.push(portResource, "updated", vmWith(2, later))
	n.push(portResource, "updated", vmWith(2, disabled))
	expect(t, "answers", n.answers, 2)
	n.push(portResource, "updated", vmWith(3, nil))
	n.push(portResource, "updated", vmWith(2, later))
	expect(t, "admin state after a late copy", n.vm().AdminUp, true)
}
