//go:build e2e && soak && !guest

package trace

import (
	"fmt"
	"testing"
)

func TestVerdictsInEveryKindOfGeneratedCloud(t *testing.T) {
	for seed := *firstSeed + 1; seed <= *firstSeed+8; seed++ {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) { testGeneratedCloud(t, seed, 150) })
	}
}
