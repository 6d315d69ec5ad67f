//go:build e2e && !guest

package traffic_test

import "shunt/lab"

func (r *routerLab) publishedAcrossFailover() {
	// Only a proxy entry leads there now.
	r.Command(r.Outside, "ip", "route", "add", "fd00:2::20", "dev", lab.GuestNIC)
	defer r.Command(r.Outside, "ip", "route", "del", "fd00:2::20")
	r.publish("fd00:2::20")
	primary, backup := r.elected()
	conn := r.reaches("outside", "tcp", "fd00:2::20", "remote", "2001:db8::1")
	r.expectText("the backup", backup.proxyEntries("qrouter-r1"), false, "fd00")
	r.Must(primary.Here.CutOff())
	r.Command(r.Outside, "ip", "-6", "neighbour", "flush", "all")
	r.alive(conn)
	r.Must(primary.Here.Reconnect())
	r.elected()
	r.reaches("outside", "tcp", "fd00:2::20", "remote", "2001:db8::1")
}
