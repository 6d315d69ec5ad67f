package bench

import (
	"slices"
	"testing"
)

func TestAReportLeadsWithTheMix(t *testing.T) {
	report, err := readText(t, `{"unit": "ns", "results": [
		{"name": "a", "wire": 1, "ovs": 3, "shunt": 2}, {"name": "b", "wire": 1, "ovs": 2, "shunt": 4},
		{"name": "mix", "wire": 1, "ovs": 7, "shunt": 5}, {"name": "c", "wire": 1, "ovs": 2, "shunt": 2}]}`)
	if err != nil {
		t.Fatal(err)
	}
	var names []string
	var figures []float64
	for _, result := range report.Results {
		names, figures = append(names, result.Name), append(figures, result.EndToEnd)
	}
	if !slices.Equal(names, []string{"mix", "a", "b", "c"}) || !slices.Equal(figures, []float64{1.4, 1.5, 0.5, 1}) {
		t.Errorf("got the rows %q with the end-to-end figures %v", names, figures)
	}
}

func TestAProfileSharesTheCostOutAndLeavesPerfOut(t *testing.T) {
	const script = `
           shunt  ffffffff81000010 masked_flow_lookup
    revalidator5      7f0000000010 [unknown]
            perf  ffffffff81000020 generic_perform_write
           shunt  ffffffff81000014 masked_flow_lookup
           shunt  ffffffff81000018 masked_flow_lookup
`
	const want = `     1000  in all, from 4 samples
      750  shunt            masked_flow_lookup
      250  revalidator5     [unknown]
`
	if got := summarize(script, 1000); got != want {
		t.Errorf("got\n%swant\n%s", got, want)
	}
}
