package diagnose

import "fmt"

// dryRunFaults has the routers or networks that a dry run could not ask about, has refused, has failed on, or would make
// only in part.
type dryRunFaults struct{ unread, refused, failed, partial grouped }

// summarize reports that so many objects of all would be made, as verb says. remedy is for those that have failed.
func (c *checker) summarize(noun, verb, remedy string, made, all int, found dryRunFaults) {
	subject := noun + "s"
	c.pass(subject, fmt.Sprintf("%d of %d %s would be %s", made, all, subject, verb))
	for _, line := range found.unread.lines() {
		c.warn(subject, line, "look at shunt status once the agent runs")
	}
	for _, line := range found.refused.lines() {
		c.fail(subject, line, "correct the "+noun+"; until then the agent leaves what the node has of it alone")
	}
	for _, line := range found.failed.lines() {
		c.fail(subject, line, remedy)
	}
	for _, line := range found.partial.lines() {
		c.warn(subject, line, "correct that part of the "+noun+"; the rest would be "+verb)
	}
}
