//go:build e2e

// Package neutron tests Shunt against a real neutron-server, MariaDB and RabbitMQ, beside the stock agents.
//
// All tests share one controller. Each brings its own nodes, networks and security groups.
package neutron

import (
	"context"
	"fmt"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/gophercloud/gophercloud/v2"

	"shunt/lab"
	"shunt/lab/labtest"
	"shunt/lab/labtest/controller"
)

// patience bounds each wait. It allows for a busy machine.
var patience = 2 * time.Minute

// cloud is a lab with a controller in it.
type cloud struct {
	*lab.Lab
	controller *controller.Controller
	api        *gophercloud.ServiceClient

	nodes    int
	external *network
}

var shared *cloud

func TestMain(m *testing.M) {
	code := m.Run()
	if shared != nil {
		shared.Close()
	}
	os.Exit(code)
}

var startShared = sync.OnceValue(func() error {
	l, err := lab.New()
	if err != nil {
		return err
	}
	shared = &cloud{Lab: l}
	if shared.controller, err = controller.Add(l, patience); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(context.Background(), 3*patience)
	defer cancel()
	if err := shared.controller.StartAll(ctx); err != nil {
		var logs strings.Builder
		l.WriteLogs(&logs, 20)
		return fmt.Errorf("start the controller: %w\n%s", err, &logs)
	}
	shared.api = shared.controller.API
	return nil
})

// site is one test's hold on the shared cloud. Its methods fail the test instead of returning errors.
type site struct {
	*cloud
	labtest.T
}

// siteOf paces the waits, because most checks load the server that is being waited for.
func siteOf(c *cloud, t testing.TB) site {
	return site{c, labtest.T{TB: t, Patience: patience, Pace: 200 * time.Millisecond}}
}

func newSite(t testing.TB) site {
	t.Helper()
	labtest.Must(t, startShared())
	s := siteOf(shared, t)
	if !controller.InGuest() {
		for _, part := range s.controller.ServerParts() {
			s.ShowLogOnFailure(part)
		}
	}
	return s
}

func (s site) run(name string, test func(site)) {
	s.Subtest(name, func(t labtest.T) { test(site{s.cloud, t}) })
}
