package diagnose

import (
	"cmp"
	"fmt"
	"io"
	"slices"
	"strings"
	"text/tabwriter"

	"shunt/agent/admin"
	"shunt/agent/model"
	"shunt/agent/process"
	"shunt/agent/source/neutron/rpc"
)

// Checkup is the outcome of "shunt check". Its JSON names are a public interface.
type Checkup struct {
	Findings []Finding `json:"findings"`
	// Changes is nil unless a dry run was asked for.
	Changes []model.Change `json:"changes,omitzero"`
}

// Finding is one fact about the node.
type Finding struct {
	Agent    admin.Agent `json:"agent"`
	Subject  string      `json:"subject"`
	Severity Severity    `json:"severity"`
	Text     string      `json:"text"`
	// Fix is set unless the severity is OK.
	Fix string `json:"fix,omitempty"`
}

// Severity says how much a finding matters.
type Severity string

// The severities.
const (
	SeverityOK Severity = "ok"
	// SeverityWarning is for what leaves the agent working, but slower or with less than was configured.
	SeverityWarning Severity = "warning"
	// SeverityError is for what stops the agent, or loses traffic.
	SeverityError Severity = "error"
)

// errorIf is for what matters only if it is used.
func errorIf(used bool) Severity {
	if used {
		return SeverityError
	}
	return SeverityWarning
}

// A checker adds one agent's findings to a Checkup. None of its methods changes the node.
type checker struct {
	checkup *Checkup
	agent   admin.Agent
	*process.Settings
	// server is nil if there is none, or if it does not answer.
	server *rpc.Client
	// slowReason says why nothing would be accelerated, if nothing would.
	slowReason string
}

func (c *checker) add(severity Severity, subject, text, fix string) {
	c.checkup.Findings = append(c.checkup.Findings, Finding{c.agent, subject, severity, text, fix})
}

func (c *checker) pass(subject, text string)      { c.add(SeverityOK, subject, text, "") }
func (c *checker) warn(subject, text, fix string) { c.add(SeverityWarning, subject, text, fix) }
func (c *checker) fail(subject, text, fix string) { c.add(SeverityError, subject, text, fix) }

func (c *checker) addChanges(changes []model.Change) {
	if c.checkup.Changes != nil {
		c.checkup.Changes = append(c.checkup.Changes, changes...)
	}
}

// Count returns the number of findings of a severity.
func (c *Checkup) Count(severity Severity) (count int) {
	for _, finding := range c.Findings {
		if finding.Severity == severity {
			count++
		}
	}
	return count
}

// Print writes the findings as a table, and the changes as a diff.
func (c *Checkup) Print(out io.Writer) error {
	w := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	fmt.Fprintln(w, "AGENT\tCHECK\tRESULT\tFINDING")
	for _, f := range c.Findings {
		result := string(f.Severity)
		if f.Severity == SeverityError {
			result = strings.ToUpper(result)
		}
		fmt.Fprintf(w, "%s\t%s\t%s\t%s\n", f.Agent, f.Subject, result, strings.Join(strings.Fields(f.Text), " "))
		if f.Fix != "" {
			fmt.Fprintf(w, "\t\t\tfix: %s\n", f.Fix)
		}
	}
	if c.Changes != nil {
		c.printChanges(w)
	}
	return w.Flush()
}

var changeSigns = map[model.Action]string{model.Add: "+", model.Remove: "-", model.Alter: "~"}

func (c *Checkup) printChanges(w io.Writer) {
	changes := slices.SortedStableFunc(slices.Values(c.Changes), func(a, b model.Change) int { return cmp.Compare(a.Place, b.Place) })
	counts := map[model.Action]int{}
	for i, change := range changes {
		if i == 0 || changes[i-1].Place != change.Place {
			fmt.Fprintf(w, "\n%s\n", change.Place)
		}
		fmt.Fprintf(w, "%s %s %s\n", changeSigns[change.Action], change.Kind, change.Text)
		counts[change.Action]++
	}
	fmt.Fprintf(w, "\n%d to add, %d to remove, %d to alter\n", counts[model.Add], counts[model.Remove], counts[model.Alter])
}

// grouped collects names by a text that they share, so that a thousand ports with one problem make one finding.
type grouped struct {
	texts []string
	names map[string][]string
}

func (g *grouped) add(text, name string) {
	if g.names == nil {
		g.names = map[string][]string{}
	}
	if g.names[text] == nil {
		g.texts = append(g.texts, text)
	}
	g.names[text] = append(g.names[text], name)
}

// lines returns "NAMES: TEXT" for each text.
func (g *grouped) lines() []string {
	const shown = 5
	var lines []string
	for _, text := range g.texts {
		names := g.names[text]
		list := strings.Join(names[:min(shown, len(names))], ", ")
		if len(names) > shown {
			list += fmt.Sprintf(" and %d more", len(names)-shown)
		}
		lines = append(lines, list+": "+text)
	}
	return lines
}
