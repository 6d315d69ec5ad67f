//go:build e2e

package traffic_test

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"shunt/agent/admin"
	"shunt/agent/model"
	"shunt/lab"
	"shunt/lab/labtest"
)

const vpnFiles = lab.StateDir + "/ipsec/"

// strongSwan returns the processes in the pidfiles of r1's starter and charon, in that order.
func (r *routerLab) strongSwan() (pids []string) {
	for _, name := range []string{"starter.charon.pid", "charon.pid"} {
		text, _ := os.ReadFile(r.Here.Path(vpnFiles + "r1/var/run/" + name))
		if pid := strings.TrimSpace(string(text)); pid != "" {
			pids = append(pids, pid)
		}
	}
	return pids
}

// awaitNewStrongSwan waits until both processes of r1 have been replaced, and have their connections.
func (r *routerLab) awaitNewStrongSwan(old []string) {
	r.Helper()
	r.Await(func() error {
		if now := r.strongSwan(); len(now) != 2 || slices.ContainsFunc(now, func(pid string) bool { return slices.Contains(old, pid) }) {
			return fmt.Errorf("strongSwan was %q, and is %q", old, now)
		}
		return nil
	})
	r.Must(r.Sync(r.Deadline()))
}

func (r *routerLab) awaitVPNStatus(router model.RouterID, connection model.VPNConnectionID, want model.VPNStatus) {
	r.Helper()
	r.Await(func() error {
		all := r.RouterStatus(router).VPNConnections
		if i := slices.IndexFunc(all, func(c admin.VPNConnection) bool { return c.ID == connection }); i >= 0 {
			return labtest.Equal(all[i].Status, want)
		}
		return errors.New("status lacks " + string(connection))
	})
}
