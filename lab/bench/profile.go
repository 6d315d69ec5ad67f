package bench

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"shunt/lab/load"
)

// profileSamples is about how many samples a profile has.
const profileSamples = 20000

// profile runs a flow once more under perf, and writes each function's share of one operation to NAME-PATH.txt.
func (m *meter) profile(ctx context.Context, w workload, generator *load.Generator, window time.Duration) error {
	if err := os.MkdirAll(m.options.Profiles, 0o755); err != nil {
		return err
	}
	name := filepath.Join(m.options.Profiles, w.name+"-"+string(m.path))
	defer os.Remove(name + ".data")
	window = max(window, time.Second/2)
	sample, err := record(ctx, name+".data", generator, window)
	if err != nil {
		return err
	}
	script := exec.CommandContext(ctx, "perf", "script", "--input", name+".data", "--fields", "comm,ip,sym")
	var complaints bytes.Buffer
	script.Stderr = &complaints
	output, err := script.Output()
	if err != nil {
		return fmt.Errorf("run perf script: %w: %s", err, &complaints)
	}
	return os.WriteFile(name+".txt", []byte(summarize(string(output), sample.Cost())), 0o644)
}

// record samples every busy CPU while a flow runs.
func record(ctx context.Context, file string, generator *load.Generator, window time.Duration) (load.Sample, error) {
	// Perf starts the shell once it is recording, and ends with it.
	perf := exec.CommandContext(ctx, "perf", "record", "--all-cpus", "--no-buildid", "--mmap-pages=1024", "--event=cpu-clock:I",
		fmt.Sprint("--count=", int64(window/profileSamples)), "--output", file, "--", "sh", "-c", "echo; read -r _ || true")
	var complaints bytes.Buffer
	perf.Stderr = &complaints
	stop, err := perf.StdinPipe()
	if err != nil {
		return load.Sample{}, err
	}
	ready, err := perf.StdoutPipe()
	if err != nil {
		return load.Sample{}, err
	}
	if err := perf.Start(); err != nil {
		return load.Sample{}, err
	}
	var sample load.Sample
	if _, err = bufio.NewReader(ready).ReadString('\n'); err == nil {
		sample, err = generator.Run(ctx, window)
	}
	_ = stop.Close()
	if failure := perf.Wait(); failure != nil {
		err = errors.Join(err, fmt.Errorf("run perf record: %w: %s", failure, &complaints))
	}
	return sample, err
}

// summarize shares a cost out among the lines of perf script, each of which has a thread's name, an address and a
// function. Sampling makes the cost a few percent more than it is otherwise.
func summarize(script string, cost float64) string {
	counts, total := map[string]int{}, 0
	for line := range strings.Lines(script) {
		if fields := strings.Fields(line); len(fields) >= 3 && fields[0] != "perf" && fields[0] != "sh" {
			counts[fmt.Sprintf("%-15s  %s", fields[0], strings.Join(fields[2:], " "))]++
			total++
		}
	}
	text := new(strings.Builder)
	fmt.Fprintf(text, "%9.0f  in all, from %d samples\n", cost, total)
	for _, place := range slices.SortedFunc(maps.Keys(counts), func(a, b string) int { return cmp.Or(counts[b]-counts[a], cmp.Compare(a, b)) }) {
		fmt.Fprintf(text, "%9.0f  %s\n", cost*float64(counts[place])/float64(total), place)
	}
	return text.String()
}
