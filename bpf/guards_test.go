//go:build e2e && soak

package bpf_test

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strings"
)

// A guard is a condition in the C source, with the value that it would have if it were not there.
type guard struct {
	file, function string
	line           int
	// start and end are offsets into the file.
	start, end int
	text       string
	without    bool
}

// name stays the same when code moves.
func (g guard) name() string { return g.function + ": " + g.text }

func (g guard) String() string {
	return fmt.Sprintf("%s:%d: %s (taken as %t)", g.file, g.line, g.name(), g.without)
}

type token struct {
	text       string
	start, end int
	// partner is the index of the bracket that this one pairs with.
	partner int
}

func (t token) isOneOf(marks string) bool { return len(t.text) == 1 && strings.Contains(marks, t.text) }

var (
	// cToken also matches comments and directives, which the lexer drops.
	cToken  = regexp.MustCompile(`(?s)/\*.*?\*/|//[^\n]*|#(?:\\\n|[^\n])*|"(?:\\.|[^"])*"|\w+|\|\||&&|->|<<=?|>>=?|[-+*/%&|^<>=!]=|\S`)
	refusal = regexp.MustCompile(`^(MISS_\w+|NOT_TUNNELLED|NULL|false|0|;|outcome|TC_PASS|TC_ACT_SHOT|XDP_PASS|XDP_ABORTED)$`)
)

func lex(source string) (tokens []token) {
	var open []int
	for _, at := range cToken.FindAllStringIndex(source, -1) {
		next := token{text: source[at[0]:at[1]], start: at[0], end: at[1]}
		switch {
		case strings.HasPrefix(next.text, "/*"), strings.HasPrefix(next.text, "//"), next.text[0] == '#':
			continue
		case next.isOneOf("([{"):
			open = append(open, len(tokens))
		case next.isOneOf(")]}"):
			next.partner, open = open[len(open)-1], open[:len(open)-1]
			tokens[next.partner].partner = len(tokens)
		}
		tokens = append(tokens, next)
	}
	return tokens
}

// A guardFinder reads one file.
type guardFinder struct {
	file, source, function string
	tokens                 []token
	found                  []guard
}

// findGuards returns, for all functions of a file:
//   - each operand of ||, as if false, and each of &&, as if true;
//   - each condition of an if, as if false where it refuses something and as if true where it allows something;
//   - each condition of a ?: that chooses between a refusal and something else, as if it chose the latter.
func findGuards(file, source string) []guard {
	f := &guardFinder{file: file, source: source, tokens: lex(source)}
	for i := 1; i < len(f.tokens); i++ {
		if f.tokens[i].text != "{" {
			continue
		}
		if before := f.tokens[i-1]; before.text == ")" {
			f.function = f.tokens[before.partner-1].text
			for j := i; j < f.tokens[i].partner; j++ {
				f.visit(j)
			}
		}
		i = f.tokens[i].partner
	}
	slices.SortFunc(f.found, func(a, b guard) int { return cmp.Or(a.start-b.start, b.end-a.end) })
	return slices.Compact(f.found)
}

func (f *guardFinder) visit(i int) {
	switch t := f.tokens; t[i].text {
	case "||":
		f.add(f.reach(i, -1, "||"), i-1, false)
		f.add(i+1, f.reach(i, +1, "||"), false)
	case "&&":
		f.add(f.reach(i, -1, "||", "&&"), i-1, true)
		f.add(i+1, f.reach(i, +1, "||", "&&"), true)
	case "if":
		last := t[i+1].partner - 1
		f.addWhole(i+2, last, !f.refuses(last+2))
	case "?":
		if t[i+1].text == ":" {
			return
		}
		if yes, no := refusal.MatchString(t[i+1].text), refusal.MatchString(t[f.reach(i, +1)+2].text); yes != no {
			f.addWhole(f.reach(i, -1), i-1, no)
		}
	}
}

// refuses says whether the statement at i leads to a miss, or gives up.
func (f *guardFinder) refuses(i int) bool {
	t := f.tokens
	if t[i].text == "{" {
		// A block is judged by its last statement.
		i = t[i].partner - 1
		for !t[i-1].isOneOf(";{}") {
			i--
		}
	}
	if t[i].text == "return" {
		return refusal.MatchString(t[i+1].text) || slices.ContainsFunc(t[i:f.statementEnd(i)], isMiss)
	}
	return t[i].text == "continue" || t[i].text == "break" || t[i+1].text == "=" && isMiss(t[i+2])
}

func isMiss(t token) bool { return strings.HasPrefix(t.text, "MISS_") }

func (f *guardFinder) statementEnd(i int) int {
	return i + slices.IndexFunc(f.tokens[i:], func(t token) bool { return t.text == ";" })
}

// reach returns the far end of the operand that lies on one side of the operator at i.
func (f *guardFinder) reach(i, step int, stops ...string) int {
	stops = append(stops, ",", ";", "?", ":", "=", "+=", "-=", "|=", "&=", "return", "{", "}")
	for j := i + step; ; j += step {
		t := f.tokens[j]
		isBracket := t.isOneOf("([])")
		if slices.Contains(stops, t.text) || isBracket && (t.partner-j)*step < 0 {
			return j - step
		}
		if isBracket {
			j = t.partner
		}
	}
}

// addWhole leaves out a condition whose operands, one by one, already say more.
func (f *guardFinder) addWhole(first, last int, without bool) {
	or, and := f.reach(first-1, +1, "||") < last, f.reach(first-1, +1, "&&") < last
	if without && (or || !and) || !without && !or {
		f.add(first, last, without)
	}
}

func (f *guardFinder) add(first, last int, without bool) {
	start, end := f.tokens[first].start, f.tokens[last].end
	f.found = append(f.found, guard{
		file: f.file, function: f.function, line: 1 + strings.Count(f.source[:start], "\n"), start: start, end: end,
		text: strings.Join(strings.Fields(f.source[start:end]), " "), without: without,
	})
}

// withSwitches rewrites a file so that each of its guards asks kept(number) before it has an effect.
func withSwitches(file, source string, guards []guard) string {
	before, after := map[int]string{}, map[int]string{}
	// A guard comes before those within it.
	for number, g := range guards {
		if g.file != file {
			continue
		}
		operator := "&& "
		if g.without {
			operator = "|| !"
		}
		before[g.start] += "(("
		after[g.end] = fmt.Sprintf(") %skept(%d))", operator, number) + after[g.end]
	}
	var text strings.Builder
	for i := range len(source) {
		text.WriteString(after[i] + before[i] + source[i:i+1])
	}
	return text.String()
}
