//go:build e2e

package trace

import (
	"testing"
	"os"
	"fmt"
	"shunt/lab"
	"shunt/lab/labtest"
)

func TestX(t *testing.T) {
	text, _ := os.ReadFile("testdata/topology.yaml")
	c := labtest.Deploy(t, string(text), lab.Options{Accelerate: true})
	script, _ := os.ReadFile("/tmp/w/trace-scratch/s.sh")
	out, err := c.Members[0].Run(t.Context(), "bash", "-c", string(script))
	fmt.Println(out, err)
}
