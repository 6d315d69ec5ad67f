package bench

import (
	"fmt"
	"io"
	"math"
	"slices"
	"text/tabwriter"

	"shunt/agent/model"
	"shunt/lab"
)

// Unit is what costs are counted in.
type Unit string

// The units.
const (
	Nanoseconds Unit = "ns"
	// Instructions is right only where the clock advances one nanosecond per instruction.
	Instructions Unit = "instructions"
)

// Report is the outcome of a run. Its JSON names are a public interface.
type Report struct {
	Kernel   string         `json:"kernel"`
	Datapath model.Datapath `json:"datapath"`
	Unit     Unit           `json:"unit"`
	Results  []Result       `json:"results"`
}

// Result gives the cost of one operation of a workload over each of the three paths.
type Result struct {
	Name  string  `json:"name"`
	Wire  float64 `json:"wire"`
	OVS   float64 `json:"ovs"`
	Shunt float64 `json:"shunt"`
	// OverheadRatio is (OVS - Wire) / (Shunt - Wire). It is nil if noise has hidden either difference.
	OverheadRatio *float64 `json:"overhead_ratio"`
	// EndToEnd is OVS / Shunt.
	EndToEnd float64 `json:"end_to_end"`
	// HitRate is the share of the packets seen by the fast path that it forwarded.
	HitRate float64 `json:"hit_rate"`
}

func newResult(name string, wire, ovs, shunt, hitRate float64) Result {
	r := Result{Name: name, Wire: round(wire, 0), OVS: round(ovs, 0), Shunt: round(shunt, 0), HitRate: round(hitRate, 5)}
	if r.OVS > r.Wire && r.Shunt > r.Wire {
		r.OverheadRatio = new(round((r.OVS-r.Wire)/(r.Shunt-r.Wire), 3))
	}
	return r
}

// finish puts the headline first, and works out the end-to-end figures, which a saved report may lack.
func (r *Report) finish() {
	for i := range r.Results {
		r.Results[i].EndToEnd = round(r.Results[i].OVS/r.Results[i].Shunt, 3)
	}
	if i := slices.IndexFunc(r.Results, func(result Result) bool { return result.Name == headline }); i > 0 {
		r.Results = slices.Concat(r.Results[i:i+1], r.Results[:i], r.Results[i+1:])
	}
}

func round(value float64, decimals int) float64 {
	scale := math.Pow10(decimals)
	return math.Round(value*scale) / scale
}

// WriteTable writes the report for people.
func (r *Report) WriteTable(w io.Writer) error {
	fmt.Fprintf(w, "Linux %s, %s, %s per operation\n\n", r.Kernel, lab.DescribeDatapath(r.Datapath), r.Unit)
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "WORKLOAD\tWIRE\tOVS\tSHUNT\tOVERHEAD RATIO\tEND TO END\tHITS")
	for _, result := range r.Results {
		ratio := "-"
		if result.OverheadRatio != nil {
			ratio = fmt.Sprintf("%.1f", *result.OverheadRatio)
		}
		fmt.Fprintf(table, "%s\t%.0f\t%.0f\t%.0f\t%s\t%.2fx\t%.1f%%\n",
			result.Name, result.Wire, result.OVS, result.Shunt, ratio, result.OVS/result.Shunt, 100*result.HitRate)
	}
	return table.Flush()
}
