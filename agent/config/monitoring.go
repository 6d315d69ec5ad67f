package config

import (
	"net/netip"
	"time"
)

// Monitoring says how an agent shows its metrics and its health.
type Monitoring struct {
	// Address is where they are served. It is the zero value if they are not.
	Address      netip.AddrPort
	StallTimeout time.Duration
}

// SwitchMonitoring returns the L2 agent's Monitoring. Each agent has an option of its own for the address, because
// they often read the same file.
func (c *Config) SwitchMonitoring() (Monitoring, error) {
	return c.monitoring("l2_metrics_address")
}

// RouterMonitoring returns the L3 agent's Monitoring.
func (c *Config) RouterMonitoring() (Monitoring, error) {
	return c.monitoring("l3_metrics_address")
}

// DHCPMonitoring returns the DHCP agent's Monitoring.
func (c *Config) DHCPMonitoring() (Monitoring, error) {
	return c.monitoring("dhcp_metrics_address")
}

// MetadataMonitoring returns the metadata agent's Monitoring.
func (c *Config) MetadataMonitoring() (Monitoring, error) {
	return c.monitoring("metadata_metrics_address")
}

func (c *Config) monitoring(name string) (Monitoring, error) {
	r := c.reader()
	stall := r.option("shunt", "stall_timeout")
	settings := Monitoring{StallTimeout: stall.seconds(time.Second, forever)}
	if o := r.option("shunt", name); o.text != "" {
		var err error
		if settings.Address, err = netip.ParseAddrPort(o.text); err != nil || settings.Address.Port() == 0 {
			o.reject(o.text, "an IP address and a port, such as "+definitions[o.key].fallback+", or empty to serve no metrics")
		}
	}
	return settings, r.err()
}
