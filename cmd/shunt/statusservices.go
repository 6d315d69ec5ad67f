package main

import (
	"fmt"
	"io"
	"strconv"
	"strings"

	"shunt/agent/admin"
	"shunt/agent/model"
)

func failedNetworks(networks []admin.DHCPNetwork) (failures []string) {
	for _, network := range networks {
		if network.State == admin.NetworkFailed || network.State == admin.NetworkRefused {
			failures = append(failures, fmt.Sprintf("network %s: %s", model.Label(network.ID, network.Name), network.Error))
		}
	}
	return failures
}

func printNetworks(w io.Writer, networks []admin.DHCPNetwork) {
	if len(networks) == 0 {
		printField(w, "Networks", "none")
		return
	}
	for _, network := range networks {
		for _, warning := range network.Warnings {
			printField(w, "Warning", fmt.Sprintf("network %s: %s", model.Label(network.ID, network.Name), warning))
		}
	}
	fmt.Fprintln(w, "\nNETWORK\tNAME\tSTATE\tDEVICE\tADDRESSES\tPORTS\tMETADATA\tERROR")
	for _, network := range networks {
		printRow(w, string(network.ID), network.Name.Short(), string(network.State), strings.Join(network.Devices, ","), joinAddresses(network.Addresses),
			strconv.Itoa(network.Ports), yesOrNo(network.Metadata), network.Error)
	}
}

func printMetadata(w io.Writer, status *admin.MetadataStatus) {
	printField(w, "Socket", status.Socket)
	printField(w, "Nova", status.Nova)
	var total uint64
	for _, count := range status.Requests {
		total += count
	}
	fmt.Fprintf(w, "Requests\t%d\n", total)
	for _, outcome := range admin.RequestOutcomes {
		if count := status.Requests[outcome]; count > 0 {
			fmt.Fprintf(w, "  %s\t%d\n", outcome, count)
		}
	}
}
