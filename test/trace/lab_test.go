//go:build e2e

package trace
