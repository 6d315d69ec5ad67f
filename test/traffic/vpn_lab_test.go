//go:build e2e

package traffic_test

import (
	"errors"
	"slices"

	"shunt/agent/admin"
	"shunt/agent/model"
	"shunt/lab/labtest"
)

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
