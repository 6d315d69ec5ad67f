package loader

import (
	"fmt"
	"os"
	"testing"
	_ "unsafe" // For go:linkname.

	"shunt/agent/model"
	"shunt/maps"
)

// The mutation check in the package bpf runs these tests on other programs than the embedded ones.

//go:linkname embeddedObject shunt/bpf._ShuntBytes
var embeddedObject []byte

func useMutantIfGiven() (err error) {
	if path := os.Getenv("SHUNT_MUTANT"); path != "" {
		embeddedObject, err = os.ReadFile(path)
	}
	return err
}

// reportGuards prints which guards have had an effect, if the programs were built to record that.
func reportGuards(t testing.TB, fastPath *FastPath) {
	if record := fastPath.collection.Variables["guards_met"]; record != nil {
		met := make([]byte, record.Size())
		must(t, record.Get(met))
		fmt.Printf("guards met: %s %x\n", t.Name(), met)
	}
}

func TestTheVerifierAcceptsEveryProgram(t *testing.T) {
	settings := newSettings(t)
	must(t, Probe(settings, XDP))
	withUplinkXDP(&settings)
	load(t, settings, TC)
	inspector, err := Inspect(settings.PinPath)
	must(t, err)
	defer inspector.Close()
	_, err = inspector.Explain(maps.Probe{Protocol: model.UDP})
	must(t, err)
}
