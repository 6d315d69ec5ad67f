package topology

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"reflect"
	"slices"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v3"
)

const (
	maxFileSize = 8 << 20
	// shownProblems keeps the error of a thoroughly wrong file readable in a log line. After maxProblems, no more are
	// looked for.
	shownProblems, maxProblems = 10, 1000
)

// Load reads and checks the topology at path.
func Load(path string) (*File, error) {
	var text []byte
	file, err := os.Open(path)
	if err == nil {
		defer file.Close()
		text, err = io.ReadAll(io.LimitReader(file, maxFileSize+1))
	}
	if err != nil {
		return nil, fmt.Errorf("read the topology: %w", err)
	}
	return Parse(path, text)
}

// Parse reads and checks a topology. Each line of its error has the form "name:line: key: reason".
func Parse(name string, text []byte) (*File, error) {
	if err := checkSize(name, text); err != nil {
		return nil, err
	}
	root, err := parseYAML(name, text)
	if err != nil {
		return nil, err
	}
	file, report := new(File), &report{lines: map[path]int{}}
	(&decoder{report: report}).decode(root, reflect.ValueOf(file).Elem(), "")
	if len(report.problems) == 0 {
		file.check(report)
	}
	if err := report.err(name); err != nil {
		return nil, err
	}
	file.allowForIPv6Underlay()
	return file, nil
}

func parseYAML(name string, text []byte) (*yaml.Node, error) {
	var root *yaml.Node
	for stream := yaml.NewDecoder(bytes.NewReader(text)); ; {
		var document yaml.Node
		switch err := stream.Decode(&document); {
		case errors.Is(err, io.EOF) && root == nil:
			return nil, fmt.Errorf("%s:1: the file is empty; a topology needs at least one entry under nodes", name)
		case errors.Is(err, io.EOF):
			return root, nil
		case err != nil:
			return nil, fmt.Errorf("%w%s", syntaxError(name, err), likelyCause(text))
		case isNull(document.Content[0]):
		case root != nil:
			return nil, fmt.Errorf("%s:%d: a second YAML document starts here; a topology is one document", name, document.Line)
		default:
			root = document.Content[0]
		}
	}
}

// syntaxError moves the line number to the front. The library has no error type that carries it.
func syntaxError(name string, err error) error {
	reason := strings.TrimPrefix(err.Error(), "yaml: ")
	if strings.HasPrefix(reason, "unknown anchor") { // The library would repeat the value, which may be a key.
		reason = "unknown anchor; if a value begins with *, put it in quotes"
	}
	if rest, ok := strings.CutPrefix(reason, "line "); ok {
		line, reason, _ := strings.Cut(rest, ": ")
		return fmt.Errorf("%s:%s: invalid YAML: %s", name, line, reason)
	}
	return fmt.Errorf("%s: invalid YAML: %s", name, reason)
}

// likelyCause points out what editors and pasting leave behind, which the library's errors do not name.
func likelyCause(text []byte) string {
	number := 0
	for line := range bytes.Lines(text) {
		number++
		switch unindented := bytes.TrimLeft(line, " "); {
		case bytes.HasPrefix(unindented, []byte("#")):
		case bytes.HasPrefix(unindented, []byte("\t")):
			return fmt.Sprintf("; line %d is indented with a tab, but YAML needs spaces", number)
		case bytes.HasPrefix(unindented, []byte("```")):
			return fmt.Sprintf("; line %d is Markdown, so remove it", number)
		case bytes.ContainsRune(line, '\u00a0'):
			return fmt.Sprintf("; line %d has a no-break space, but YAML needs plain ones", number)
		}
	}
	return ""
}

// A path names a value in the file, as in "ports[2].mac".
type path string

func (p path) key(name string) path {
	if p == "" {
		return path(name)
	}
	return p + "." + path(name)
}

func (p path) index(i int) path { return p + "[" + path(strconv.Itoa(i)) + "]" }

func (p path) parent() path { return p[:max(0, strings.LastIndexAny(string(p), ".["))] }

// A report collects what is wrong with a file.
type report struct {
	lines    map[path]int
	problems []problem
}

type problem struct {
	line int
	text string
}

// line returns where a value is written or, if it is missing, where it belongs.
func (r *report) line(at path) int {
	for r.lines[at] == 0 && at != "" {
		at = at.parent()
	}
	return r.lines[at]
}

func (r *report) add(at path, format string, args ...any) {
	r.addOnLine(r.line(at), at, format, args...)
}

func (r *report) addOnLine(line int, at path, format string, args ...any) {
	if r.full() {
		return
	}
	text := fmt.Sprintf(format, args...)
	if at != "" {
		text = string(at) + ": " + text
	}
	r.problems = append(r.problems, problem{line, text})
}

func (r *report) full() bool { return len(r.problems) == maxProblems }

func (r *report) err(name string) error {
	slices.SortStableFunc(r.problems, func(a, b problem) int { return a.line - b.line })
	var errs []error
	for _, p := range r.problems[:min(len(r.problems), shownProblems)] {
		errs = append(errs, fmt.Errorf("%s:%d: %s", name, p.line, p.text))
	}
	if more := len(r.problems) - shownProblems; r.full() {
		errs = append(errs, fmt.Errorf("%s: and at least %d more", name, more))
	} else if more > 0 {
		errs = append(errs, fmt.Errorf("%s: and %d more", name, more))
	}
	return errors.Join(errs...)
}
