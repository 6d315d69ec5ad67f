package config

import (
	"math"
	"strings"
	"time"
	"unicode"

	"shunt/agent/model"
)

func (r *reader) ha() model.HASettings {
	password := r.option(defaultSection, "ha_vrrp_auth_password")
	if strings.ContainsFunc(password.line(), unicode.IsControl) {
		password.fail("must hold no tab or other control character")
	}
	return model.HASettings{
		ConfigDir:           r.option(defaultSection, "ha_confs_path").daemonPath(),
		AuthType:            r.option(defaultSection, "ha_vrrp_auth_type").choice("PASS", "AH"),
		AuthPassword:        password.text,
		AdvertInterval:      time.Duration(r.option(defaultSection, "ha_vrrp_advert_int").integer(1, 255)) * time.Second,
		HealthCheckInterval: time.Duration(r.option(defaultSection, "ha_vrrp_health_check_interval").integer(0, math.MaxInt32)) * time.Second,
		NoTrack:             r.option(defaultSection, "keepalived_use_no_track").boolean(),
		Conntrackd:          r.conntrackd(),
	}
}

func (r *reader) conntrackd() model.ConntrackdSettings {
	option := func(name string) option { return r.option(defaultSection, "ha_conntrackd_"+name) }
	size := func(name string) int { return option(name).integer(1, math.MaxInt32) }
	multicast := option("ipv4_mcast_addr")
	settings := model.ConntrackdSettings{
		Enabled:        option("enabled").boolean(),
		HashSize:       size("hashsize"),
		HashLimit:      size("hashlimit"),
		UnixBacklog:    size("unix_backlog"),
		EventBuffer:    size("socketbuffersize"),
		MaxEventBuffer: size("socketbuffersize_max_grown"),
		SendBuffer:     size("sndsocketbuffer"),
		ReceiveBuffer:  size("rcvsocketbuffer"),
		// A router's port is this plus its virtual router ID.
		BasePort: uint16(option("group").integer(1, math.MaxUint16-math.MaxUint8)),
	}
	if err := settings.Multicast.UnmarshalText([]byte(multicast.text)); err != nil || !settings.Multicast.Is4() || !settings.Multicast.IsMulticast() {
		multicast.reject(multicast.text, "an IPv4 multicast address")
	}
	return settings
}
