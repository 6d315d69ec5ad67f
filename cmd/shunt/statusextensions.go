package main

import (
	"fmt"
	"io"
	"slices"

	"shunt/agent/admin"
)

func failedServices(services []admin.Service) (failures []string) {
	for _, service := range services {
		if service.Error != "" {
			failures = append(failures, service.Error)
		}
	}
	return slices.Compact(failures)
}

func printServices(w io.Writer, services []admin.Service) {
	for _, service := range services {
		text := fmt.Sprintf("%s, for %d of the ports", service.Name, service.Ports)
		for _, outcome := range admin.PacketOutcomes {
			if count := service.Packets[outcome]; count > 0 {
				text += fmt.Sprintf(", %d %s", count, outcome)
			}
		}
		if service.Error != "" {
			text += "\nDOWN: " + service.Error
		}
		if service.LastFailure != "" {
			text += "\nlast failure: " + service.LastFailure
		}
		printField(w, "Service", text)
	}
}
