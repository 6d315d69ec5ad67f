// Package haproxy describes the metadata proxy of a namespace, which passes guests' requests on to the metadata agent.
// It does no I/O.
package haproxy

import (
	"cmp"
	"fmt"
	"path/filepath"
	"time"

	"shunt/agent/model"
)

// Service is the proxy.
const Service model.Service = "haproxy"

// Proxy serves the guests of one router, or else of one network. Its values must be safe to write into a file.
type Proxy struct {
	Router  model.RouterID
	Network model.NetworkID
	// Binds has the arguments of each bind directive. Without any, the proxy is not to run.
	Binds []string
}

func (p Proxy) id() string { return cmp.Or(string(p.Router), string(p.Network)) }

// Daemon has the files of the stock agents' proxy.
func (p Proxy) Daemon(settings *model.MetadataSettings, pidDir string) model.Daemon {
	d := model.Daemon{
		Service:    Service,
		Owner:      p.id(),
		ConfigFile: filepath.Join(settings.ConfigDir, p.id()+".conf"),
		PIDFile:    filepath.Join(pidDir, p.id()+".pid.haproxy"),
		Marker:     "/" + p.id() + ".conf",
		NoReload:   true,
		// The stock agent limits the threads only from 2025.2 on, and logs more when it is being debugged.
		Optional: []string{"nbthread ", "log /dev/log "},
		// Up to 2026.1, it writes an IPv6 address and its port without these.
		Cosmetic: "[]",
	}
	if len(p.Binds) > 0 {
		d.Config, d.Args = p.config(d.PIDFile, settings), []string{"-f", d.ConfigFile}
	}
	return d
}

// config has the directives of the stock agents' proxy, so that a running one can be adopted as it is.
// The metadata agent trusts the two headers to say which tenant is asking, so a guest's own must never pass.
func (p Proxy) config(pidFile string, metadata *model.MetadataSettings) string {
	set, deleted := "Router", "Network"
	if p.Router == "" {
		set, deleted = deleted, set
	}
	var binds string
	for _, bind := range p.Binds {
		binds += "    bind " + bind + "\n"
	}
	tables, checks := rateLimit(metadata.RateLimit)
	return fmt.Sprintf(`global
    log /dev/log local0 info
    log-tag haproxy-metadata-proxy-%[1]s
    user %[2]s
    group %[3]s
    maxconn 1024
    nbthread 2
    pidfile %[4]s
    daemon

defaults
    log global
    mode http
    option httplog
    option dontlognull
    option http-server-close
    option forwardfor
    retries 3
%[5]s
%[6]slisten listener
%[7]s%[8]s    server metadata %[9]s
    http-request del-header X-Neutron-%[10]s-ID
    http-request set-header X-Neutron-%[11]s-ID %[1]s
`, p.id(), metadata.User, metadata.Group, pidFile, timeouts(metadata.Timeouts), tables, binds, checks, metadata.Socket, deleted, set)
}

func seconds(d time.Duration) string { return fmt.Sprintf("%.0fs", d.Seconds()) }

func timeouts(t model.ProxyTimeouts) string {
	line := func(name string, d time.Duration) string { return "    timeout " + name + " " + seconds(d) + "\n" }
	return line("http-request", t.Request) + line("connect", t.Connect) + line("client", t.Client) + line("server", t.Server) +
		line("http-keep-alive", t.KeepAlive)
}

// rateLimit returns a table of recent requests for each window, and the listener's lines that count and refuse by them.
func rateLimit(limit *model.ProxyRateLimit) (tables, checks string) {
	if limit == nil {
		return "", ""
	}
	key, kept := "ip", seconds(max(limit.Base.Length, limit.Burst.Length))
	if limit.Family == model.IPv6 {
		key = "ipv6"
	}
	var refusals string
	for i, window := range []model.RequestWindow{limit.Base, limit.Burst} {
		table := [...]string{"base", "burst"}[i] + "_rate_limiter"
		tables += fmt.Sprintf("backend %s\n    stick-table type %s size 10k expire %s store http_req_rate(%s)\n\n", table, key, kept, seconds(window.Length))
		checks += fmt.Sprintf("    http-request track-sc%d src table %s\n", i, table)
		refusals += fmt.Sprintf("    http-request deny deny_status 429 if { src_http_req_rate(%s) gt %d }\n", table, window.Requests)
	}
	return tables, checks + refusals
}
