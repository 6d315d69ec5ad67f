package main

import (
	"fmt"
	"io"
	"slices"

	"shunt/agent/admin"
	"shunt/agent/model"
)

// printPortFirewalls lists the ports that have a firewall group.
func printPortFirewalls(w io.Writer, ports []admin.Port) {
	ports = slices.DeleteFunc(slices.Clone(ports), func(p admin.Port) bool { return p.Firewall == nil })
	if len(ports) == 0 {
		return
	}
	fmt.Fprintln(w, "\nFIREWALL OF PORT\tNAME\tGROUP\tSTATUS\tNOTE")
	for _, port := range ports {
		group := port.Firewall
		printRow(w, string(port.ID), port.Name.Short(), model.Label(group.Group, group.Name), string(group.Status), group.NotOpening)
	}
}
