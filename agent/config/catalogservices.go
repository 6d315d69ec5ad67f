package config

// The options that only the stock DHCP and metadata agents have.

const dnsmasqDriver = "neutron.agent.linux.dhcp.Dnsmasq"

const ownPace = "Each network is retried by itself, with back-off"

var dhcpOptions = []group{
	{defaultSection, dhcpOnly, []definition{
		{"dhcp_driver", text, dnsmasqDriver, supported, "Any other is refused"},
		{"dhcp_confs", text, "$state_path/dhcp", supported, ""},
		{"dhcp_lease_duration", integer, "86400", supported, ""},
		{"dhcp_renewal_time", integer, "0", supported, ""},
		{"dhcp_rebinding_time", integer, "0", supported, ""},
		{"dhcp_broadcast_reply", boolean, "false", supported, ""},
		{"dns_domain", text, "openstacklocal", supported, ""},
		{"dnsmasq_config_file", text, "", supported, "When the agent starts, it restarts each dnsmasq that is older than this file"},
		{"dnsmasq_dns_servers", list, "", supported, ""},
		{"dnsmasq_local_resolv", boolean, "false", supported, ""},
		{"dnsmasq_base_log_dir", text, none, supported, ""},
		{"dnsmasq_lease_max", integer, "16777216", supported, ""},
		{"dnsmasq_enable_addr6_list", boolean, "false", supported, "A port is offered up to 8 addresses in one subnet"},
		{"dnsmasq_txt_record", text, "", supported, ""},
		{"enable_isolated_metadata", boolean, "false", supported, ""},
		{"force_metadata", boolean, "false", supported, ""},
		{"enable_metadata_network", boolean, "false", supported, ""},
		{"resync_interval", integer, "5", noEffect, ownPace},
		{"resync_throttle", integer, "1", noEffect, ownPace},
		{"num_sync_threads", integer, "4", noEffect, "The number of workers follows that of the processors"},
		{"bulk_reload_interval", integer, "0", noEffect, "Changes that come during a reload share the next"},
	}},
}

var metadataOptions = []group{
	{defaultSection, metadataOnly, []definition{
		{"nova_metadata_host", text, "127.0.0.1", supported, ""},
		{"nova_metadata_port", port, "8775", supported, ""},
		{"nova_metadata_protocol", text, "http", supported, ""},
		{"nova_metadata_insecure", boolean, "false", supported, ""},
		{"auth_ca_cert", text, none, supported, "A file. By default the system's roots"},
		{"nova_client_cert", text, "", supported, ""},
		{"nova_client_priv_key", text, "", supported, ""},
		{"metadata_proxy_shared_secret", secret, "", supported, ""},
		{"metadata_proxy_socket_mode", text, "deduce", supported, ""},
		{"metadata_workers", integer, none, noEffect, "One process serves all requests at once"},
		{"metadata_backlog", integer, "4096", noEffect, "The backlog is `net.core.somaxconn`"},
	}},
}
