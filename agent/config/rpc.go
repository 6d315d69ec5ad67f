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
	Prefetch         int
	// CertificateLogin is the login method EXTERNAL.
	CertificateLogin bool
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

// Queues says how exchanges and queues are declared.
type Queues struct {
	Durable, AutoDelete, Quorum                    bool
	DeliveryLimit, MaxMemoryLength, MaxMemoryBytes int
	TransientQuorum, StreamFanout                  bool
	TransientTTL                                   time.Duration
	// Owner is the queue manager's "hostname:processname", or empty if that is off.
	Owner string
}

// TLS holds the ssl options of the connection to the broker.
type TLS struct {
	Enabled                   bool
	CAFile, CertFile, KeyFile string
	// AnyCertificate accepts any broker, and AnyName one with a trusted certificate for another name.
	AnyCertificate, AnyName bool
}

// RPC returns the options of oslo.messaging and of the heartbeat.
func (c *Config) RPC() (RPC, error) {
	r := c.reader()
	rpc := r.rpc(defaultSection)
	return rpc, r.err()
}

// rpc takes transport_url from a section.
func (r *reader) rpc(section string) RPC {
	r.query = r.queryOptions(section)
	url := r.option(section, "transport_url")
	if url.text == "" && r.err() == nil {
		url.fail("is not set; pass neutron.conf with --config-file, or run without a server with --topology")
	}
	login := r.option(rabbit, "rabbit_login_method")
	rpc := RPC{
		TransportURL:       Secret(url.line()),
		Exchange:           r.option(defaultSection, "control_exchange").line(),
		ResponseTimeout:    r.option(defaultSection, "rpc_response_timeout").seconds(time.Second, forever),
		MaxResponseTimeout: r.option(defaultSection, "rpc_response_max_timeout").seconds(time.Second, forever),
		ReportInterval:     r.option("agent", "report_interval").seconds(0, forever),
		LogHeartbeats:      r.option("agent", "log_agent_heartbeats").boolean(),
		AvailabilityZone:   r.option("agent", "availability_zone").line(),
		VhostUserSocketDir: r.option("ovs", "vhostuser_socket_dir").line(),
		HeartbeatTimeout:   r.option(rabbit, "heartbeat_timeout_threshold").seconds(0, forever),
		Prefetch:           r.option(rabbit, "rabbit_qos_prefetch_count").integer(0, math.MaxUint16),
		CertificateLogin:   login.choice("PLAIN", "AMQPLAIN", "EXTERNAL") == "EXTERNAL",
		Queues:             r.queues(),
		TLS:                r.tls(),
	}
	if rpc.CertificateLogin && (!rpc.TLS.Enabled || rpc.TLS.CertFile == "") {
		login.fail("EXTERNAL needs ssl = true and ssl_cert_file")
	}
	return rpc
}

func (r *reader) queues() Queues {
	limit := func(name string) int { return r.option(rabbit, name).integer(0, math.MaxInt) }
	stream := r.option(rabbit, "rabbit_stream_fanout")
	queues := Queues{
		Durable:         r.option(rabbit, "amqp_durable_queues").boolean(),
		AutoDelete:      r.option(rabbit, "amqp_auto_delete").boolean(),
		Quorum:          r.option(rabbit, "rabbit_quorum_queue").boolean(),
		DeliveryLimit:   limit("rabbit_quorum_delivery_limit"),
		MaxMemoryLength: limit("rabbit_quorum_max_memory_length"),
		MaxMemoryBytes:  limit("rabbit_quorum_max_memory_bytes"),
		TransientQuorum: r.option(rabbit, "rabbit_transient_quorum_queue").boolean(),
		StreamFanout:    stream.boolean(),
		TransientTTL:    time.Duration(r.option(rabbit, "rabbit_transient_queues_ttl").integer(0, math.MaxInt32)) * time.Second,
	}
	if queues.StreamFanout && !queues.TransientQuorum {
		stream.fail("needs rabbit_transient_quorum_queue = true")
	}
	if named := r.option(rabbit, "use_queue_manager"); named.boolean() {
		queues.Owner = r.option(rabbit, "hostname").line() + ":" + r.option(rabbit, "processname").line()
		if len(queues.Owner) > maxQueueOwner {
			named.fail("hostname and processname must have at most %d characters together", maxQueueOwner-1)
		}
	}
	return queues
}

// maxQueueOwner leaves room for a topic in the 255 bytes of a queue's name.
const maxQueueOwner = 190

func (r *reader) tls() TLS {
	verify := r.option("shunt", "verify_broker")
	tls := TLS{
		Enabled:        r.option(rabbit, "ssl").boolean(),
		CAFile:         r.option(rabbit, "ssl_ca_file").line(),
		CertFile:       r.option(rabbit, "ssl_cert_file").line(),
		KeyFile:        r.option(rabbit, "ssl_key_file").line(),
		AnyCertificate: !verify.boolean(),
		AnyName:        !r.option(rabbit, "ssl_enforce_hostname_verification").boolean(),
	}
	if tls.Enabled && tls.AnyCertificate && r.err() == nil {
		verify.warn("is off, so whoever can intercept the connection to the broker can read its password and command this agent")
	}
	return tls
}
