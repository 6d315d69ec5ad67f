//go:build e2e && soak

package bpf_test

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"encoding/hex"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"
)

var (
	onlyGuards = flag.String("mutation.only", "", "check only the guards that match this regular expression")
	testLimit  = flag.Int("mutation.limit", 0, "give up on a guard after so many tests; zero is no limit")
)

const (
	// sparesFile lists the guards that no test can miss, with the reasons.
	sparesFile = "testdata/spare-guards.txt"
	// memoryFile says which test caught each guard the last time. It only saves time.
	memoryFile   = "../bin/mutation.json"
	verifierTest = "TestTheVerifierAcceptsEveryProgram"
	// explainTest loads a program by itself, whose guards are therefore not recorded.
	explainTest = "TestExplainAgreesWithPacketsAndChangesNothing"

	// noGuard marks the place in the object file that holds the number of the guard to remove.
	noGuard uint32 = 0x6e6f6e65
)

// Compiling takes seconds, so one object holds all mutants, and a constant in it chooses one. The verifier knows that
// constant, and sees a program without that guard. The object also records in which tests a guard has an effect, since
// only those can notice that it is gone.
const mutantPrelude = `
static const volatile unsigned int removed_guard = %#x;
volatile unsigned char guards_met[%d];
#define kept(number) (guards_met[number] = 1, removed_guard != (number))
#include "shunt.c"
`

// The loader's tests run the programs on frames. Without any one guard, one of them must fail, or the verifier refuse.
func TestEveryGuardIsNeeded(t *testing.T) {
	m := newMutator(t)
	spares := readSpares(t, m.guards)
	only := regexp.MustCompile(*onlyGuards)

	queue := make(chan int, len(m.guards))
	for number, g := range m.guards {
		if !spares[g.name()] && only.MatchString(g.String()) {
			queue <- number
		}
	}
	close(queue)
	t.Logf("%d guards, of which %d are checked", len(m.guards), len(queue))
	var workers sync.WaitGroup
	for range 2 {
		workers.Go(func() {
			for number := range queue {
				if err := m.check(number); err != nil {
					t.Errorf("%s: %v", m.guards[number], err)
				}
			}
		})
	}
	workers.Wait()
}

type mutator struct {
	folder, tests string
	guards        []guard
	object        []byte
	// witnesses lists, for each guard, the tests in which it has an effect.
	witnesses [][]string
	// loads is how often each test loads the programs, which is most of its cost.
	loads map[string]int

	mu sync.Mutex
	// catchers holds tests, by the names of the guards that they have caught.
	catchers map[string]string
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func run(t *testing.T, command *exec.Cmd) string {
	t.Helper()
	output, err := command.CombinedOutput()
	if err != nil {
		t.Fatalf("%s: %v\n%s", command, err, guardsMet.ReplaceAll(output, nil))
	}
	return string(output)
}

func newMutator(t *testing.T) *mutator {
	m := &mutator{folder: t.TempDir(), loads: map[string]int{}, catchers: map[string]string{}}
	paths, err := filepath.Glob("c/*.[ch]")
	must(t, err)
	for _, path := range paths {
		source, err := os.ReadFile(path)
		must(t, err)
		file := filepath.Base(path)
		m.guards = append(m.guards, findGuards(file, string(source))...)
		must(t, os.WriteFile(filepath.Join(m.folder, file), []byte(offStack(withSwitches(file, string(source), m.guards))), 0o600))
	}
	m.tests = filepath.Join(m.folder, "loader.test")
	run(t, exec.Command("go", "test", "-c", "-o", m.tests, "../loader"))

	intact := m.compile(t)
	m.object, err = os.ReadFile(intact)
	must(t, err)
	if places := bytes.Count(m.object, binary.LittleEndian.AppendUint32(nil, noGuard)); places != 1 {
		t.Fatalf("the guard's number has %d places in the object", places)
	}
	// If a test failed with all guards in place, it would seem to catch them all.
	m.findWitnesses(t, run(t, m.command(intact, ".")))

	if memory, err := os.ReadFile(memoryFile); err == nil {
		must(t, json.Unmarshal(memory, &m.catchers))
	}
	must(t, os.MkdirAll(filepath.Dir(memoryFile), 0o755))
	return m
}

var (
	functionBody = regexp.MustCompile(`(?ms)^\{$.*?^\}$`)
	largeLocal   = regexp.MustCompile(`(?m)^\t(struct (?:prediction|expected|probe|plan) \w+;)$`)
)

// offStack makes room for what the switches spill. No two cores give these variables different values in a test.
func offStack(source string) string {
	return functionBody.ReplaceAllStringFunc(source, func(body string) string { return largeLocal.ReplaceAllString(body, "\tstatic $1") })
}

var generateLine = regexp.MustCompile(`go:generate .* -cc (\S+) .* -- (.*)`)

// compile returns the path of an object that is built as `make generate` does it.
func (m *mutator) compile(t *testing.T) string {
	doc, err := os.ReadFile("doc.go")
	must(t, err)
	generate := generateLine.FindStringSubmatch(string(doc))
	source, object := filepath.Join(m.folder, "mutants.c"), filepath.Join(m.folder, "mutants.o")
	must(t, os.WriteFile(source, fmt.Appendf(nil, mutantPrelude, noGuard, len(m.guards)), 0o600))
	// The compiler must not conclude from a null pointer's use that a guard is still there.
	flags := []string{"-w", "-fno-delete-null-pointer-checks", "-target", "bpfel", "-g", "-c", source, "-o", object}
	run(t, exec.Command(generate[1], append(strings.Fields(generate[2]), flags...)...))
	return object
}

func (m *mutator) command(object, pattern string) *exec.Cmd {
	command := exec.Command(m.tests, "-test.failfast", "-test.timeout=20m", "-test.run="+pattern)
	command.Dir, command.Env = "../loader", append(os.Environ(), "SHUNT_MUTANT="+object)
	return command
}

var guardsMet = regexp.MustCompile(`guards met: (\S+) (\w+)\n`)

func (m *mutator) findWitnesses(t *testing.T, output string) {
	m.witnesses = make([][]string, len(m.guards))
	for _, line := range guardsMet.FindAllStringSubmatch(output, -1) {
		test := line[1]
		met, err := hex.DecodeString(line[2])
		must(t, err)
		m.loads[test]++
		for number, effect := range met {
			if effect != 0 && !slices.Contains(m.witnesses[number], test) {
				m.witnesses[number] = append(m.witnesses[number], test)
			}
		}
	}
}

// candidates returns the tests that could catch a guard, the likeliest and cheapest first.
func (m *mutator) candidates(number int) []string {
	m.mu.Lock()
	defer m.mu.Unlock()
	g, promise := m.guards[number], map[string]int{}
	for name, test := range m.catchers {
		if strings.HasPrefix(name, g.function+":") {
			promise[test] = 1
		}
	}
	promise[m.catchers[g.name()]] = 2
	tests := slices.DeleteFunc(slices.Clone(m.witnesses[number]), func(test string) bool { return test == verifierTest })
	slices.SortStableFunc(tests, func(a, b string) int { return cmp.Or(promise[b]-promise[a], m.loads[a]-m.loads[b]) })
	tests = append(tests, explainTest)
	// Most guards fall to the first test that meets them.
	if promise[verifierTest] == 2 {
		return slices.Insert(tests, 0, verifierTest)
	}
	return slices.Insert(tests, min(len(tests), 2), verifierTest)
}

// check fails if no test notices that a guard is gone.
func (m *mutator) check(number int) error {
	object := filepath.Join(m.folder, fmt.Sprint(number, ".o"))
	number32 := func(n uint32) []byte { return binary.LittleEndian.AppendUint32(nil, n) }
	if err := os.WriteFile(object, bytes.Replace(m.object, number32(noGuard), number32(uint32(number)), 1), 0o600); err != nil {
		return err
	}
	defer os.Remove(object)

	for tried, test := range m.candidates(number) {
		if *testLimit > 0 && tried == *testLimit {
			return fmt.Errorf("%d of %d tests pass without it", tried, len(m.witnesses[number])+1)
		}
		output, err := m.command(object, "^"+strings.ReplaceAll(regexp.QuoteMeta(test), "/", "$/^")+"$").CombinedOutput()
		if err != nil && !bytes.Contains(output, []byte("--- FAIL")) {
			return fmt.Errorf("run %s: %w\n%s", test, err, output)
		}
		if err != nil {
			return m.remember(m.guards[number], test)
		}
	}
	if len(m.witnesses[number]) == 0 {
		return errors.New("it has no effect in any test")
	}
	return errors.New("all tests pass without it")
}

func (m *mutator) remember(g guard, test string) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.catchers[g.name()] = test
	memory, err := json.MarshalIndent(m.catchers, "", "\t")
	if err != nil {
		return err
	}
	return os.WriteFile(memoryFile, memory, 0o644)
}

// readSpares returns the names of the guards in sparesFile, all of which must exist.
func readSpares(t *testing.T, guards []guard) map[string]bool {
	text, err := os.ReadFile(sparesFile)
	must(t, err)
	spares := map[string]bool{}
	for line := range strings.Lines(string(text)) {
		if line = strings.TrimSpace(line); line != "" && line[0] != '#' {
			spares[line] = true
		}
	}
	for _, name := range slices.Sorted(maps.Keys(spares)) {
		if !slices.ContainsFunc(guards, func(g guard) bool { return g.name() == name }) {
			t.Errorf("%s names a guard that is gone: %s", sparesFile, name)
		}
	}
	return spares
}
