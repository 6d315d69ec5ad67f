//go:build e2e && guest && !brief

package traffic_test

import "testing"

// Connections open in the fast path only on the kernel datapath.
func TestKernelPortFirewall(t *testing.T) { newPortFirewallCloud(t).portFirewalls() }
