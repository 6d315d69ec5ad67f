package metadatapath

import (
	"crypto/hmac"
	"crypto/sha256"
	"fmt"
	"path"
	"strings"
	"time"

	"shunt/agent/haproxy"
	"shunt/agent/model"
	"shunt/agent/set"
)

const (
	// proxyName is the stock agent's, by which either agent finds the other's proxy.
	proxyName = "host_metadata_proxy"
	// drainTime is how long a proxy that has been replaced may go on with its connections.
	drainTime = 30 * time.Second
	// maxGuestConnections keeps one guest from using up those of the proxy.
	maxGuestConnections = 32
)

// Proxy returns the daemon, which does not run while there are no guests.
//
// Nova trusts several headers that begin with X, and a WSGI server may read X_Tenant_ID as X-Tenant-ID, so all of those
// are deleted. So is whatever could turn the connection into a tunnel, in which headers would pass unseen.
func (e *Extension) Proxy() model.Daemon {
	s := e.Settings
	d := model.Daemon{
		Service: haproxy.Service, Owner: proxyName, Marker: proxyName, Secret: true, NoReload: true,
		ConfigFile: path.Join(s.StateDir, proxyName+".haproxy.conf"), PIDFile: path.Join(s.PIDDir, proxyName+".pid.haproxy"),
	}
	if len(e.Guests) == 0 {
		return d
	}
	var choices, backends strings.Builder
	for _, id := range set.Sorted(e.Guests) {
		guest := e.Guests[id]
		signature := hmac.New(sha256.New, s.Secret)
		signature.Write([]byte(guest.Instance.ID))
		fmt.Fprintf(&choices, "    use_backend guest_%[1]s if { src %[1]s }\n", guest.Alias.Address)
		fmt.Fprintf(&backends, `
backend guest_%s
    http-request set-header X-Instance-ID %s
    http-request set-header X-Tenant-ID %s
    http-request set-header X-Instance-ID-Signature %x
    server nova %s
`, guest.Alias.Address, guest.Instance.ID, guest.Instance.Project, signature.Sum(nil), s.Nova)
	}
	d.Args = []string{"-f", d.ConfigFile, "-p", d.PIDFile}
	d.Config = fmt.Sprintf(`global
    log /dev/log local0 info
    log-tag haproxy-%s
    user %s
    group %s
    maxconn 1024
    nbthread 2
    hard-stop-after %.0fs
    daemon

defaults
    mode http
    log global
    option httplog
    option dontlognull
    retries 3
    timeout http-request 30s
    timeout http-keep-alive 30s
    timeout connect 30s
    timeout client 32s
    timeout server 32s

frontend public
    bind %s
    monitor-uri /monitoruri
    stick-table type ip size 64k expire 1m store conn_cur
    tcp-request connection track-sc0 src
    tcp-request connection reject if { sc0_conn_cur gt %d }
    http-request deny if METH_CONNECT
    http-request del-header x -m beg
    http-request del-header forwarded
    http-request del-header upgrade
%s%s`, proxyName, s.User, s.Group, drainTime.Seconds(), s.Proxy(), maxGuestConnections, &choices, &backends)
	return d
}
