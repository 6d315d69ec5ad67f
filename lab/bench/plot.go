package bench

import (
	"bytes"
	_ "embed"
	"encoding/json"
	"encoding/xml"
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"text/template"

	"shunt/lab"
)

// ReadReport joins reports that were saved as JSON. If only names workloads, it keeps just those.
func ReadReport(paths, only []string) (*Report, error) {
	var report *Report
	for _, path := range paths {
		part, err := readPart(path)
		switch {
		case err != nil:
			return nil, err
		case report == nil:
			report = part
		case part.Kernel != report.Kernel || part.Datapath != report.Datapath || part.Unit != report.Unit:
			return nil, fmt.Errorf("%s differs from %s in its kernel, datapath or unit", path, paths[0])
		default:
			report.Results = append(report.Results, part.Results...)
		}
	}
	if report == nil {
		return nil, errors.New("no report is named")
	}
	for _, name := range only {
		if !slices.ContainsFunc(report.Results, func(r Result) bool { return r.Name == name }) {
			return nil, fmt.Errorf("%s has no workload %q", strings.Join(paths, " with "), name)
		}
	}
	report.Results = slices.DeleteFunc(report.Results, func(r Result) bool { return len(only) > 0 && !slices.Contains(only, r.Name) })
	report.finish()
	return report, nil
}

func readPart(path string) (*Report, error) {
	text, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	report := new(Report)
	if err = json.Unmarshal(text, report); err == nil {
		err = report.check()
	}
	if err != nil {
		return nil, fmt.Errorf("%s is not a report of shunt bench --json: %w", path, err)
	}
	return report, nil
}

func (r *Report) check() error {
	if len(r.Results) == 0 {
		return errors.New("it has no results")
	}
	if r.Unit != Nanoseconds && r.Unit != Instructions {
		return fmt.Errorf("its unit is %q, not %s or %s", r.Unit, Nanoseconds, Instructions)
	}
	for _, result := range r.Results {
		if min(result.Wire, result.OVS, result.Shunt) <= 0 {
			return fmt.Errorf("workload %q needs costs above zero for wire, ovs and shunt", result.Name)
		}
	}
	return nil
}

//go:embed plot.svg.tmpl
var plotText string

// The template lays out what does not depend on the report, and these must agree with it.
const (
	plotTop, plotRow, plotFoot = 112, 46, 38
	fullBar                    = 380
)

// captions say what one operation of a workload is.
var captions = map[string]string{
	headline:             "Mixed server traffic, VXLAN",
	"vxlan-dns":          "DNS query, new socket, VXLAN",
	"fip-crr":            "New TCP connection, floating IP",
	"dvr-crr":            "New TCP connection, DVR",
	"vxlan-udp":          "Small UDP packet, VXLAN",
	"vxlan-rr":           "TCP round trip, VXLAN",
	"vxlan-bulk":         "TCP bulk, 64 KiB, VXLAN",
	"vxlan-crr":          "New TCP connection, VXLAN",
	"local-udp":          "Small UDP packet, one node",
	"fip-udp":            "Small UDP packet, floating IP",
	"fip-rr":             "TCP round trip, floating IP",
	"mix-logged":         "Mixed server traffic, logged",
	"fip-firewalled-udp": "UDP, firewalled floating IP",
	"fip-firewalled-crr": "New TCP connection, firewalled",
	"fip-metered-udp":    "UDP, metered floating IP",
	"fip-vxlan-udp":      "UDP, floating IP and VXLAN",
	"routed-udp":         "Small UDP packet, routed",
	"vlan-udp":           "Small UDP packet, VLAN",
	"vxlan6-udp":         "UDP, IPv6 in VXLAN over IPv6",
	"dvr-udp":            "UDP, distributed router",
	"dvr-fip-udp":        "UDP, distributed floating IP",
	"hybrid-udp":         "UDP, VXLAN, hybrid firewall",
	"hybrid-rr":          "TCP round trip, hybrid firewall",
	"hybrid-crr":         "New TCP connection, hybrid firewall",
	"snat-udp":           "Small UDP packet, default SNAT",
	"snat-crr":           "Short connection, default SNAT",
	"dvr-snat-udp":       "UDP, DVR with central SNAT",
	"limited-udp":        "UDP, VXLAN, rate limit",
	"trunk-udp":          "UDP, trunk subport",
	"geneve-udp":         "Small UDP packet, Geneve",
	"gre-udp":            "Small UDP packet, GRE",
	"vxlan-icmp":         "Ping, VXLAN",
	"miss-udp":           "UDP that never hits, VXLAN",
	"vxlan-udp-4k":       "UDP in 4,096 flows, VXLAN",
	"vxlan-udp-64k":      "UDP in 65,536 flows, VXLAN",
	"xdp-udp":            "UDP into a tap, native XDP",
	"tc-udp":             "UDP into a tap, TC",
}

type chart struct {
	Setting        string
	Height, Footer int
	Instructions   bool
	Rows           []chartRow
}

type chartRow struct {
	Y                  int
	Name, Caption      string
	Bars               [2]bar
	Overhead, EndToEnd string
}

// A bar is Length long, of which the wire's cost takes the first Wire.
type bar struct {
	Class        string
	Y            int
	Wire, Length float64
	Cost         string
}

// WritePlot draws the report in an SVG file. Each workload has a scale of its own, which starts at zero.
func (r *Report) WritePlot(path string) error {
	svg, err := r.plot()
	if err == nil {
		err = os.WriteFile(path, svg, 0o644)
	}
	if err != nil {
		return fmt.Errorf("draw the chart: %w", err)
	}
	return nil
}

func (r *Report) plot() ([]byte, error) {
	bottom := plotTop + plotRow*len(r.Results)
	c := chart{
		Setting: fmt.Sprintf("Linux %s, %s", r.Kernel, lab.DescribeDatapath(r.Datapath)),
		Height:  bottom + plotFoot, Footer: bottom, Instructions: r.Unit == Instructions,
	}
	for i, result := range r.Results {
		scale := fullBar / max(result.OVS, result.Shunt)
		// Noise can put a path below the wire.
		newBar := func(class string, y int, cost float64) bar {
			return bar{class, y, round(scale*min(result.Wire, cost), 1), round(scale*cost, 1), thousands(cost)}
		}
		row := chartRow{
			Y: plotTop + plotRow*i, Name: result.Name, Caption: captions[result.Name],
			Bars:     [2]bar{newBar("ovs", 8, result.OVS), newBar("shunt", 24, result.Shunt)},
			Overhead: "–", EndToEnd: fmt.Sprintf("%.2f×", result.OVS/result.Shunt),
		}
		if result.OverheadRatio != nil {
			row.Overhead = fmt.Sprintf("%.1f×", *result.OverheadRatio)
		}
		c.Rows = append(c.Rows, row)
	}
	plot, err := template.New("plot").Funcs(template.FuncMap{"text": xmlText}).Parse(plotText)
	if err != nil {
		return nil, err
	}
	var svg bytes.Buffer
	err = plot.Execute(&svg, c)
	return svg.Bytes(), err
}

func xmlText(text string) string {
	var escaped bytes.Buffer
	_ = xml.EscapeText(&escaped, []byte(text)) // A buffer takes every write.
	return escaped.String()
}

func thousands(value float64) string {
	text := strconv.FormatFloat(value, 'f', 0, 64)
	for i := len(text) - 3; i > 0; i -= 3 {
		text = text[:i] + "," + text[i:]
	}
	return text
}
