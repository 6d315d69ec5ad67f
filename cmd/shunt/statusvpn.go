package main

import (
	"fmt"
	"io"
	"strings"

	"shunt/agent/admin"
)

func printVPNConnections(w io.Writer, routers []admin.Router) {
	heading := "\nVPN CONNECTION\tNAME\tROUTER\tPEER\tPEER SUBNETS\tSTATUS\n"
	for _, router := range routers {
		for _, c := range router.VPNConnections {
			fmt.Fprint(w, heading)
			heading = ""
			peer, status := "", string(c.Status)
			if c.Peer.IsValid() {
				peer = c.Peer.String()
			}
			if c.Reason != "" {
				status += ": " + c.Reason
			}
			subnets := make([]string, len(c.PeerSubnets))
			for i, subnet := range c.PeerSubnets {
				subnets[i] = subnet.String()
			}
			printRow(w, string(c.ID), c.Name.Short(), string(router.ID), peer, strings.Join(subnets, ","), status)
		}
	}
}
