package config

import (
	"math"
	"time"
)

// RPC says how to reach neutron-server.
type RPC struct {
	TransportURL Secret
	// Exchange is control_exchange.
	Exchange                            string
	ResponseTimeout, MaxResponseTimeout time.Duration
	// ReportInterval is the time between heartbeats to the server. With zero, one is sent only on connecting.
	ReportInterval time.Duration
	LogHeartbeats  bool
	// AvailabilityZone and VhostUserSocketDir are only passed on in heartbeats.
	AvailabilityZone, VhostUserSocketDir string
	// HeartbeatTimeout is how long a silent broker is waited for.
	HeartbeatTimeout time.Duration
	Queues           Queues
	TLS              TLS
}

// Secret is text that holds a password. Only a conversion to string shows it.
type Secret string

const redacted = "(hidden)"

func (Secret) String() string { return redacted }

// GoString hides the text from %#v.
func (Secret) GoString() string { return redacted }

// MarshalText hides the text from JSON and from log/slog.
func (Secret) MarshalText() ([]byte, error) { return []byte(redacted), nil }

// Queues says how topic queues are declared.
type Queues struct {
	Durable                                        bool
	AutoDelete                                     bool
	Quorum                                         bool
	DeliveryLimit, MaxMemoryLength, MaxMemoryBytes int
}

// TLS holds the ssl options of the connection to the broker.
type TLS struct {
	Enabled                   bool
	CAFile, CertFile, KeyFile string
	VerifyHostname            bool
}

const rabbit = "oslo_messaging_rabbit"

// RPC returns the options of oslo.messaging and of the heartbeat.
func (c *Config) RPC() (RPC, error) {
	r := c.reader()
	url := r.option(defaultSection, "transport_url", "")
	if url.text == "" && r.err() == nil {
		url.fail("is not set; pass neutron.conf with --config-file, or run without a server with --topology")
	}
	rpc := RPC{
		TransportURL:       Secret(url.line()),
		Exchange:           r.option(defaultSection, "control_exchange", "neutron").line(),
		ResponseTimeout:    r.option(defaultSection, "rpc_response_timeout", "60").seconds(time.Second, forever),
		MaxResponseTimeout: r.option(defaultSection, "rpc_response_max_timeout", "600").seconds(time.Second, forever),
		ReportInterval:     r.option("agent", "report_interval", "30").seconds(0, forever),
		LogHeartbeats:      r.option("agent", "log_agent_heartbeats", "false").boolean(),
		AvailabilityZone:   r.option("agent", "availability_zone", "nova").line(),
		VhostUserSocketDir: r.option("ovs", "vhostuser_socket_dir", "/var/run/openvswitch").line(),
		HeartbeatTimeout:   r.option(rabbit, "heartbeat_timeout_threshold", "60").seconds(0, forever),
		Queues:             r.queues(),
		TLS:                r.tls(),
	}
	return rpc, r.err()
}

func (r *reader) queues() Queues {
	limit := func(name string, deprecated ...key) int {
		return r.option(rabbit, name, "0", deprecated...).integer(0, math.MaxInt)
	}
	// With either, the server declares its fanout exchanges in a way that Shunt's declarations would conflict with.
	r.option(rabbit, "rabbit_transient_quorum_queue", "false").unsupported("quorum queues for fanouts and replies")
	r.option(rabbit, "rabbit_stream_fanout", "false").unsupported("streams for fanouts")
	return Queues{
		Durable:       r.option(rabbit, "amqp_durable_queues", "false").boolean(),
		AutoDelete:    r.option(rabbit, "amqp_auto_delete", "false", key{defaultSection, "amqp_auto_delete"}).boolean(),
		Quorum:        r.option(rabbit, "rabbit_quorum_queue", "false").boolean(),
		DeliveryLimit: limit("rabbit_quorum_delivery_limit"),
		// Zed spells these two "quroum"; later releases keep that as a deprecated name.
		MaxMemoryLength: limit("rabbit_quorum_max_memory_length", key{rabbit, "rabbit_quroum_max_memory_length"}),
		MaxMemoryBytes:  limit("rabbit_quorum_max_memory_bytes", key{rabbit, "rabbit_quroum_max_memory_bytes"}),
	}
}

func (r *reader) tls() TLS {
	return TLS{
		Enabled:        r.option(rabbit, "ssl", "false", key{rabbit, "rabbit_use_ssl"}).boolean(),
		CAFile:         r.option(rabbit, "ssl_ca_file", "", key{rabbit, "kombu_ssl_ca_certs"}).line(),
		CertFile:       r.option(rabbit, "ssl_cert_file", "", key{rabbit, "kombu_ssl_certfile"}).line(),
		KeyFile:        r.option(rabbit, "ssl_key_file", "", key{rabbit, "kombu_ssl_keyfile"}).line(),
		VerifyHostname: r.option(rabbit, "ssl_enforce_hostname_verification", "false").boolean(),
	}
}
