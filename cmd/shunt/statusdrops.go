package main

import (
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"

	"shunt/agent/admin"
	"shunt/agent/model"
)

func printNetworkLog(w io.Writer, log *admin.NetworkLog) {
	if log != nil {
		printField(w, "Network log", fmt.Sprintf("for %d of the ports, %d records written, %d left out", log.Ports, log.Written, log.LeftOut))
	}
}

func failedNetworkLog(log *admin.NetworkLog) []string {
	if log == nil || log.Error == "" {
		return nil
	}
	return []string{"cannot write the network log: " + log.Error}
}

// printDrops lists the ports that have had any.
func printDrops(w io.Writer, ports []admin.Port) {
	ports = slices.DeleteFunc(slices.Clone(ports), func(p admin.Port) bool { return len(p.Drops) == 0 })
	if len(ports) == 0 {
		return
	}
	fmt.Fprint(w, "\nDROPS OF PORT\tNAME")
	for _, reason := range model.DropReasons {
		fmt.Fprint(w, "\t", strings.ToUpper(strings.ReplaceAll(string(reason), "_", " ")))
	}
	fmt.Fprintln(w)
	for _, port := range ports {
		cells := []string{string(port.ID), port.Name.Short()}
		for _, reason := range model.DropReasons {
			cells = append(cells, strconv.FormatUint(port.Drops[reason], 10))
		}
		printRow(w, cells...)
	}
}
