//go:build e2e && soak && guest

package traffic_test

import "testing"

// Under emulation these take too long for every run, so the kernel datapath meets them only in a soak.

func TestSoakKernelRevocationUnderLoad(t *testing.T) { TestRevocationUnderLoad(t) }

func TestSoakKernelFloatingIPRevocationUnderLoad(t *testing.T) { TestFloatingIPRevocationUnderLoad(t) }

func TestSoakKernelUpgrade(t *testing.T) { TestUpgrade(t) }

func TestSoakKernelConnectionLimit(t *testing.T) { TestConnectionLimit(t) }
