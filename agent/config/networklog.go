package config

import "shunt/agent/model"

// maxLogLimit bounds the records that may wait for each port, and what a flood may ask of the agent.
const maxLogLimit = 1_000_000

// NetworkLog returns the section [network_log], whichever extensions are on.
func (c *Config) NetworkLog() (*model.NetworkLogSettings, error) {
	r := c.reader()
	settings := r.networkLog()
	return settings, r.err()
}

func (r *reader) networkLog() *model.NetworkLogSettings {
	return &model.NetworkLogSettings{
		RateLimit:  r.option("network_log", "rate_limit").integer(model.MinLogRate, maxLogLimit),
		BurstLimit: r.option("network_log", "burst_limit").integer(model.MinLogBurst, maxLogLimit),
		File:       r.option("network_log", "local_output_log_base").line(),
		Journal:    r.option(defaultSection, "use_journal").boolean(),
	}
}
