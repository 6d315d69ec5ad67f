package config

import (
	"math/bits"
	"path/filepath"
	"regexp"
	"strconv"
	"time"

	"shunt/agent/model"
)

// Logging says where an agent's log goes and how it looks.
type Logging struct {
	Debug bool
	JSON  bool
	// File is empty if there is no log file.
	File   string
	Stderr bool
	Syslog bool
	// Facility is a syslog facility as it was written, such as "LOG_USER".
	Facility string
}

// Logging returns oslo.log's options. Given only log_dir, the file is named after the stock agent called program.
func (c *Config) Logging(program string) (Logging, error) {
	r := c.reader()
	logging := Logging{
		Debug:    r.option(defaultSection, "debug", "false").boolean(),
		JSON:     r.option(defaultSection, "use_json", "false").boolean(),
		File:     r.option(defaultSection, "log_file", "", key{defaultSection, "logfile"}).line(),
		Stderr:   r.option(defaultSection, "use_stderr", "false").boolean(),
		Syslog:   r.option(defaultSection, "use_syslog", "false").boolean(),
		Facility: r.option(defaultSection, "syslog_log_facility", "LOG_USER").line(),
	}
	if dir := r.option(defaultSection, "log_dir", "", key{defaultSection, "logdir"}).line(); dir != "" {
		if logging.File == "" {
			logging.File = program + ".log"
		}
		if !filepath.IsAbs(logging.File) {
			logging.File = filepath.Join(dir, logging.File)
		}
	}
	// Under systemd, standard error is the journal.
	if r.option(defaultSection, "use_journal", "false").boolean() || logging.File == "" && !logging.Syslog {
		logging.Stderr = true
	}
	return logging, r.err()
}

// Host returns the name by which the server, or a topology file, knows this node.
func (c *Config) Host() (string, error) {
	r := c.reader()
	return r.host(), r.err()
}

var validHost = regexp.MustCompile(`^[A-Za-z0-9_][A-Za-z0-9_.:-]*$`)

func (r *reader) host() string {
	host := r.option(defaultSection, "host", r.config.hostname)
	if !validHost.MatchString(host.text) {
		host.reject(host.text, "a host name")
	}
	return host.text
}

// RunDir returns the folder of the agents' status sockets.
func (c *Config) RunDir() (string, error) {
	r := c.reader()
	return r.option("shunt", "run_dir", model.DefaultRunDir).path(), r.err()
}

// The lease stays below the 10 s after which OVS forgets an idle flow.
const (
	minLease    = 100 * time.Millisecond
	maxLease    = 8 * time.Second
	minMaxFlows = 1 << 4
	maxMaxFlows = 1 << 24
)

// FastPath returns the [fastpath] section.
func (c *Config) FastPath() (model.FastPathSettings, error) {
	r := c.reader()
	maxFlows := r.option("fastpath", "max_flows", strconv.Itoa(model.DefaultMaxFlows))
	lease := r.option("fastpath", "lease", strconv.FormatFloat(model.DefaultLease.Seconds(), 'f', -1, 64))
	settings := model.FastPathSettings{
		Enabled:  r.option("fastpath", "enabled", "false").boolean(),
		PinPath:  r.option("fastpath", "pin_path", model.DefaultPinPath).path(),
		Lease:    lease.seconds(minLease, maxLease),
		MaxFlows: uint32(maxFlows.integer(minMaxFlows, maxMaxFlows)),
	}
	if bits.OnesCount32(settings.MaxFlows) != 1 {
		maxFlows.reject(maxFlows.text, "a power of two")
	}
	return settings, r.err()
}
