package config

import (
	"net/netip"
	"os"
	"strconv"

	"shunt/agent/model"
)

// maxSocketPath is what fits into the address of a Unix socket.
const maxSocketPath = 107

// MetadataAgent returns the settings of the metadata agent. The defaults are the stock agent's.
func (c *Config) MetadataAgent() (model.MetadataAgentSettings, error) {
	r := c.reader()
	socket := r.option(defaultSection, "metadata_proxy_socket")
	settings := model.MetadataAgentSettings{Host: r.host(), Socket: socket.daemonPath(), SocketMode: r.socketMode(), Nova: r.nova()}
	if len(settings.Socket) > maxSocketPath {
		socket.fail("must have at most %d characters", maxSocketPath)
	}
	return settings, r.err()
}

func (r *reader) socketMode() uint32 {
	// own reports whether an option leaves the proxy with the agent's own user or group.
	own := func(name string, id int, nameOf func(string) (string, error)) bool {
		written := r.option(defaultSection, name).line()
		ownName, _ := nameOf(strconv.Itoa(id)) // An ID without a name can be written only as a number.
		return written == "" || written == strconv.Itoa(id) || written == ownName
	}
	user := own("metadata_proxy_user", os.Geteuid(), userName) || own("metadata_proxy_user", 0, userName)
	group := own("metadata_proxy_group", os.Getegid(), groupName)
	switch mode := r.option(defaultSection, "metadata_proxy_socket_mode").choice("deduce", "user", "group", "all"); {
	case mode == "user", mode == "deduce" && user:
		return 0o644
	case mode == "group", mode == "deduce" && group:
		return 0o664
	}
	return 0o666
}

func (r *reader) nova() model.NovaSettings {
	option := func(name string) option { return r.option(defaultSection, name) }
	certificate := option("nova_client_cert")
	nova := model.NovaSettings{
		Scheme: option("nova_metadata_protocol").choice("http", "https"), Host: option("nova_metadata_host").hostAddress(), Port: option("nova_metadata_port").port(),
		Secret:   []byte(option("metadata_proxy_shared_secret").line()),
		Insecure: option("nova_metadata_insecure").boolean(),
		TLS:      model.TLSFiles{CA: option("auth_ca_cert").line(), Certificate: certificate.line(), Key: option("nova_client_priv_key").line()},
	}
	if (nova.TLS.Certificate == "") != (nova.TLS.Key == "") {
		certificate.warn("and nova_client_priv_key must both be set; as under the stock agent, no certificate is sent")
		nova.TLS.Certificate, nova.TLS.Key = "", ""
	}
	return nova
}

func (o option) hostAddress() string {
	if address, err := netip.ParseAddr(o.text); (err != nil || address.Zone() != "") && (o.text == "" || !validDomain.MatchString(o.text)) {
		o.reject(o.text, "a host name or an IP address")
	}
	return o.text
}
