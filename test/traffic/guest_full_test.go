//go:build e2e && guest && !brief

package traffic_test

import "testing"

// "make test-guest" also repeats these on the kernel datapath. "make test" has no time for that.

func TestKernelFastPathEqualsSlowPath(t *testing.T) { TestFastPathEqualsSlowPath(t) }

func TestKernelKindsOfTraffic(t *testing.T) { TestKindsOfTraffic(t) }
