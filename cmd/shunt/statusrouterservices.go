package main

import (
	"fmt"
	"io"
	"strings"

	"shunt/agent/admin"
)

func printRouterServices(w io.Writer, routers []admin.Router) {
	for _, router := range routers {
		var parts []string
		note := func(present bool, format string, args ...any) {
			if present {
				parts = append(parts, fmt.Sprintf(format, args...))
			}
		}
		note(router.ConntrackHelpers > 0, "conntrack helpers: %d", router.ConntrackHelpers)
		note(router.NDPProxy, "addresses published here: %d", len(router.Published))
		note(router.SNATLogged, "SNAT is logged")
		note(router.LoggedPorts > 0, "interfaces with a firewall log: %d", router.LoggedPorts)
		if parts != nil {
			printField(w, "Services", fmt.Sprintf("router %s: %s", router.Label(), strings.Join(parts, ", ")))
		}
	}
}
