package config

import (
	"fmt"
	"strings"
	"testing"
)

func TestBadValuesOfTheDHCPAndMetadataAgentsAreNamed(t *testing.T) {
	for line, agent := range map[string]agents{
		"dhcp_driver = other.Driver":                           dhcpOnly,
		"dns_domain = a,b":                                     dhcpOnly,
		"dhcp_lease_duration = -2":                             dhcpOnly,
		"dnsmasq_txt_record = a\n b":                           dhcpOnly,
		"dhcp_confs = /a b":                                    dhcpOnly,
		"nova_metadata_host = http://nova":                     metadataOnly,
		"nova_metadata_protocol = ftp":                         metadataOnly,
		"metadata_proxy_socket_mode = 777":                     metadataOnly,
		"metadata_proxy_socket = /" + strings.Repeat("a", 107): metadataOnly,
	} {
		name, _, _ := strings.Cut(line, " ")
		if err := readAll(load(t, everythingOn, "[DEFAULT]\n"+line+"\n"))[agent]; !strings.Contains(fmt.Sprint(err), name+":") {
			t.Errorf("%s: %v", line, err)
		}
	}
}

func TestTheProxyCanOpenTheMetadataSocket(t *testing.T) {
	for options, want := range map[string]uint32{
		"":                           0o644,
		"metadata_proxy_user = root": 0o644,
		"metadata_proxy_user = 4321": 0o664,
		"metadata_proxy_user = 4321\nmetadata_proxy_group = 4321": 0o666,
		"metadata_proxy_socket_mode = group":                      0o664,
	} {
		if settings, err := load(t, "[DEFAULT]\n"+options+"\n").MetadataAgent(); err != nil || settings.SocketMode != want {
			t.Errorf("%q: the mode is %o (%v), want %o", options, settings.SocketMode, err, want)
		}
	}
}
