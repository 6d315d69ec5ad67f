package config

import (
	"math/bits"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"

	"shunt/agent/model"
)

// Logging says where an agent's log goes and how it looks.
type Logging struct {
	Debug bool
	JSON  bool
	// File is empty if there is no log file.
	File    string
	Stderr  bool
	Journal bool
	Syslog  bool
	// Facility is the number of a syslog facility.
	Facility int
}

// Logging returns oslo.log's options. Given only log_dir, the file is named after the stock agent called program.
func (c *Config) Logging(program string) (Logging, error) {
	r := c.reader()
	logging := Logging{
		Debug:   r.option(defaultSection, "debug").boolean(),
		JSON:    r.option(defaultSection, "use_json").boolean(),
		File:    r.option(defaultSection, "log_file").line(),
		Stderr:  r.option(defaultSection, "use_stderr").boolean(),
		Journal: r.option(defaultSection, "use_journal").boolean(),
		Syslog:  r.option(defaultSection, "use_syslog").boolean(),
	}
	if logging.Syslog || logging.Journal {
		logging.Facility = r.option(defaultSection, "syslog_log_facility").facility()
	}
	if dir := r.option(defaultSection, "log_dir").line(); dir != "" {
		if logging.File == "" {
			logging.File = program + ".log"
		}
		if !filepath.IsAbs(logging.File) {
			logging.File = filepath.Join(dir, logging.File)
		}
	}
	if logging.File == "" && !logging.Syslog && !logging.Journal {
		logging.Stderr = true
	}
	return logging, r.err()
}

// facilities are in the order of their numbers, of which four have no name.
var facilities = []string{
	"kern", "user", "mail", "daemon", "auth", "syslog", "lpr", "news", "uucp", "cron", "authpriv", "ftp",
	16: "local0", "local1", "local2", "local3", "local4", "local5", "local6", "local7",
}

func (o option) facility() int {
	name := strings.TrimPrefix(strings.ToLower(o.text), "log_")
	number := slices.Index(facilities, name)
	if name == "" || number < 0 {
		o.reject(o.text, "a syslog facility, such as LOG_USER or LOG_LOCAL0")
	}
	return number
}

// Host returns the name by which the server, or a topology file, knows this node.
func (c *Config) Host() (string, error) {
	r := c.reader()
	return r.host(), r.err()
}

var validHost = regexp.MustCompile(`^[A-Za-z0-9_][A-Za-z0-9_.:-]*$`)

func (r *reader) host() string {
	// Every agent asks for its host first, and no value can be trusted while some lie elsewhere.
	if sources := r.option(defaultSection, "config_source"); len(sources.entries()) > 0 {
		sources.fail("Shunt reads options only from files, the environment and flags; move these into a file")
	}
	host := r.option(defaultSection, "host")
	if !validHost.MatchString(host.text) {
		host.reject(host.text, "a host name")
	}
	return host.text
}

// RunDir returns the folder of the agents' status sockets.
func (c *Config) RunDir() (string, error) {
	r := c.reader()
	return r.option("shunt", "run_dir").path(), r.err()
}

// The fast path's lease stays below the 10 s after which OVS forgets an idle flow.
const (
	minLease    = 100 * time.Millisecond
	maxLease    = 8 * time.Second
	minMaxFlows = 1 << 4
	maxMaxFlows = 1 << 24
)

// FastPath returns the [fastpath] section.
func (c *Config) FastPath() (model.FastPathSettings, error) {
	r := c.reader()
	maxFlows := r.option("fastpath", "max_flows")
	lease := r.option("fastpath", "lease")
	settings := model.FastPathSettings{
		Enabled:   r.option("fastpath", "enabled").boolean(),
		PinPath:   r.option("fastpath", "pin_path").path(),
		Lease:     lease.seconds(minLease, maxLease),
		MaxFlows:  uint32(maxFlows.integer(minMaxFlows, maxMaxFlows)),
		UplinkXDP: r.option("fastpath", "uplink_xdp").boolean(),
	}
	if bits.OnesCount32(settings.MaxFlows) != 1 {
		maxFlows.reject(maxFlows.text, "a power of two")
	}
	return settings, r.err()
}
