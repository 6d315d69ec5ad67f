//go:build e2e && guest && soak

package trace

import "testing"

func TestKernelVerdictsWithAcceleration(t *testing.T) { testGeneratedCloud(t, 3, 40) }

func TestKernelVerdictsWithTheHybridFirewall(t *testing.T) { testGeneratedCloud(t, 4, 40) }
