package main

import (
	"fmt"
	"io"

	"shunt/agent/admin"
)

func printRouterFirewalls(w io.Writer, routers []admin.Router) {
	heading := "\nFIREWALL GROUP\tROUTER\tSTATUS\tINTERFACES\tINGRESS RULES\tEGRESS RULES\n"
	for _, router := range routers {
		for _, group := range router.FirewallGroups {
			label := string(group.ID)
			if group.Name != "" {
				label += " (" + group.Name.Short() + ")"
			}
			fmt.Fprintf(w, "%s%s\t%s\t%s\t%d\t%d\t%d\n", heading, label, router.ID, group.Status, len(group.Interfaces), group.IngressRules, group.EgressRules)
			heading = ""
		}
	}
}
