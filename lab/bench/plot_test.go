package bench

import (
	"encoding/xml"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

func readText(t *testing.T, text string, only ...string) (*Report, error) {
	t.Helper()
	path := filepath.Join(t.TempDir(), "bench.json")
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return ReadReport([]string{path}, only)
}

func TestPlotDrawsASavedReportToScale(t *testing.T) {
	report, err := readText(t, `{"kernel": "6.1 <&>", "datapath": "system", "unit": "instructions", "results": [
		{"name": "vxlan-udp", "wire": 1000, "ovs": 4000, "shunt": 2000, "overhead_ratio": 3},
		{"name": "</text>\u0000", "wire": 500, "ovs": 250, "shunt": 1000, "overhead_ratio": null}]}`)
	if err != nil {
		t.Fatal(err)
	}
	svg, err := report.plot()
	if err != nil {
		t.Fatal(err)
	}
	var drawn struct {
		Groups []struct {
			Parts []struct {
				Rects []struct {
					Width float64 `xml:"width,attr"`
				} `xml:"rect"`
				Texts []string `xml:"text"`
			} `xml:"g"`
		} `xml:"g"`
	}
	if err := xml.Unmarshal(svg, &drawn); err != nil {
		t.Fatalf("%v\n%s", err, svg)
	}
	var shares []float64
	var labels []string
	for _, group := range drawn.Groups {
		for _, part := range group.Parts {
			for _, rect := range part.Rects {
				shares = append(shares, rect.Width/fullBar)
			}
			labels = append(labels, part.Texts...)
		}
	}
	// Each bar is followed by its wire's part.
	if want := []float64{1, .25, .5, .25, .25, .25, 1, .5}; !slices.Equal(shares, want) {
		t.Errorf("the bars are %v of the full length, want %v", shares, want)
	}
	if want := []string{"4,000", "2,000", "3.0×", "2.00×", "250", "1,000", "–", "0.25×"}; !slices.Equal(labels, want) {
		t.Errorf("the figures are %q, want %q", labels, want)
	}
}

func TestReadReportNamesWhatIsWrong(t *testing.T) {
	for text, want := range map[string]string{
		``:                                      "unexpected end",
		`{}`:                                    "no results",
		`{"unit": "furlongs", "results": [{}]}`: `"furlongs"`,
		`{"unit": "ns", "results": [{"name": "x", "wire": 1, "ovs": 2}]}`: `workload "x"`,
	} {
		if _, err := readText(t, text); err == nil || !strings.Contains(err.Error(), want) || !strings.Contains(err.Error(), "bench.json") {
			t.Errorf("%s: got %v, want the file's name and %s", text, err, want)
		}
	}
}

func TestReadReportKeepsTheChosenWorkloads(t *testing.T) {
	const text = `{"unit": "ns", "results": [
		{"name": "a", "wire": 1, "ovs": 3, "shunt": 2}, {"name": "b", "wire": 1, "ovs": 3, "shunt": 2}]}`
	if report, err := readText(t, text, "b"); err != nil || len(report.Results) != 1 || report.Results[0].Name != "b" {
		t.Errorf("got %+v, %v; want only b", report, err)
	}
	if _, err := readText(t, text, "b", "c"); err == nil || !strings.Contains(err.Error(), `no workload "c"`) {
		t.Errorf("got %v, want an error that names c", err)
	}
}

func TestReadReportJoinsOnlyLikeReports(t *testing.T) {
	save := func(unit, workload string) string {
		path := filepath.Join(t.TempDir(), "half.json")
		text := `{"unit": "` + unit + `", "results": [{"name": "` + workload + `", "wire": 1, "ovs": 3, "shunt": 2}]}`
		if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
		return path
	}
	if report, err := ReadReport([]string{save("ns", "a"), save("ns", "b")}, nil); err != nil || len(report.Results) != 2 || report.Results[1].Name != "b" {
		t.Errorf("got %+v, %v; want a and b", report, err)
	}
	if _, err := ReadReport([]string{save("ns", "a"), save("instructions", "b")}, nil); err == nil || !strings.Contains(err.Error(), "differs") {
		t.Errorf("got %v, want a refusal to mix units", err)
	}
}

func TestEveryWorkloadHasACaption(t *testing.T) {
	for _, name := range Names() {
		if captions[name] == "" {
			t.Errorf("add %s to captions", name)
		}
	}
}
