package config

import (
	"slices"
	"strconv"

	"shunt/agent/model"
)

// A definition says what an option is. The catalog has one for every option that Shunt or a stock agent acts on.
type definition struct {
	name string
	kind kind
	// fallback is the default as it would be written in a file, and may refer to other options.
	fallback string
	support  support
	// note says what an operator could not tell from the stock option's help.
	note string
}

// none is the default of an option that has none. No file can hold it.
const none = "\x00"

// A kind is oslo.config's type of an option.
type kind uint8

const (
	text kind = iota
	secret
	boolean
	integer
	number
	port
	address
	list
	dict
)

// support says what Shunt does with an option.
type support string

const (
	supported support = "supported"
	noEffect  support = "without effect"
	// refusedIfSet stops start-up unless the option is off or empty.
	refusedIfSet support = "refused"
)

// agents says which agents read an option.
type agents string

const (
	l2Only       agents = "L2"
	l3Only       agents = "L3"
	dhcpOnly     agents = "DHCP"
	metadataOnly agents = "metadata"
	meteringOnly agents = "metering"
	bothAgents   agents = "both"
)

type group struct {
	section string
	agents  agents
	options []definition
}

const rabbit = "oslo_messaging_rabbit"

var catalog = slices.Concat(ownOptions, processOptions, brokerOptions, switchOptions, routerOptions, vpnOptions, dhcpOptions, metadataOptions, meteringOptions)

var definitions = func() map[key]definition {
	byKey := map[key]definition{}
	for _, group := range catalog {
		for _, d := range group.options {
			byKey[key{group.section, d.name}] = d
		}
	}
	return byKey
}()

// deprecatedNames are an option's other spellings, which oslo.config still accepts.
var deprecatedNames = map[key][]key{
	{defaultSection, "log_file"}:                     {{defaultSection, "logfile"}},
	{defaultSection, "log_dir"}:                      {{defaultSection, "logdir"}},
	{defaultSection, "log_config_append"}:            {{defaultSection, "log-config"}, {defaultSection, "log_config"}},
	{"ovs", "integration_bridge"}:                    {{"ovs", "ovs_integration_bridge"}},
	{rabbit, "amqp_auto_delete"}:                     {{defaultSection, "amqp_auto_delete"}},
	{rabbit, "kombu_missing_consumer_retry_timeout"}: {{rabbit, "kombu_reconnect_timeout"}},
	{rabbit, "kombu_reconnect_delay"}:                {{defaultSection, "kombu_reconnect_delay"}},
	{rabbit, "rabbit_ha_queues"}:                     {{defaultSection, "rabbit_ha_queues"}},
	{rabbit, "rabbit_login_method"}:                  {{defaultSection, "rabbit_login_method"}},
	{rabbit, "rabbit_retry_backoff"}:                 {{defaultSection, "rabbit_retry_backoff"}},
	{rabbit, "rpc_conn_pool_size"}:                   {{defaultSection, "rpc_conn_pool_size"}},
	{rabbit, "ssl"}:                                  {{rabbit, "rabbit_use_ssl"}},
	{rabbit, "ssl_ca_file"}:                          {{rabbit, "kombu_ssl_ca_certs"}},
	{rabbit, "ssl_cert_file"}:                        {{rabbit, "kombu_ssl_certfile"}},
	{rabbit, "ssl_key_file"}:                         {{rabbit, "kombu_ssl_keyfile"}},
	{rabbit, "ssl_version"}:                          {{rabbit, "kombu_ssl_version"}},
	notificationDrivers:                              {{defaultSection, "notification_driver"}},
	{notifications, "transport_url"}:                 {{defaultSection, "notification_transport_url"}},
	{notifications, "topics"}:                        {{"rpc_notifier2", "topics"}, {defaultSection, "notification_topics"}},
	// Zed has only the misspelt names.
	{rabbit, "rabbit_quorum_max_memory_length"}: {{rabbit, "rabbit_quroum_max_memory_length"}},
	{rabbit, "rabbit_quorum_max_memory_bytes"}:  {{rabbit, "rabbit_quroum_max_memory_bytes"}},
}

// ownOptions are those that the stock agents do not have.
var ownOptions = []group{
	{"fastpath", bothAgents, []definition{
		{"enabled", boolean, "false", supported, ""},
		{"pin_path", text, model.DefaultPinPath, supported, ""},
		{"lease", number, strconv.FormatFloat(model.DefaultLease.Seconds(), 'f', -1, 64), supported, ""},
		{"max_flows", integer, strconv.Itoa(model.DefaultMaxFlows), supported, ""},
		{"uplink_xdp", boolean, "false", supported, ""},
	}},
	{"shunt", l2Only, []definition{{"max_network_connections", integer, "0", supported, ""}}},
	{"shunt", bothAgents, []definition{
		{"run_dir", text, model.DefaultRunDir, supported, ""},
		{"ovs_run_dir", text, "/var/run/openvswitch", supported, ""},
		{"verify_broker", boolean, "true", supported, ""},
		{"stall_timeout", number, strconv.Itoa(int(model.DefaultStallTimeout.Seconds())), supported, ""},
	}},
	{"shunt", l2Only, []definition{{"l2_metrics_address", text, model.DefaultL2MetricsAddress, supported, ""}}},
	{"shunt", l3Only, []definition{{"l3_metrics_address", text, model.DefaultL3MetricsAddress, supported, ""}}},
	{"shunt", dhcpOnly, []definition{{"dhcp_metrics_address", text, model.DefaultDHCPMetricsAddress, supported, ""}}},
	{"shunt", metadataOnly, []definition{{"metadata_metrics_address", text, model.DefaultMetadataMetricsAddress, supported, ""}}},
	{"shunt", meteringOnly, []definition{{"metering_metrics_address", text, model.DefaultMeteringMetricsAddress, supported, ""}}},
}
