// Package oslo speaks oslo.messaging's RPC protocol over RabbitMQ: calls, casts, fanouts and their replies.
package oslo

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"os"
	"time"
)

// Config holds oslo.messaging's options. A zero field stands for the option's default.
type Config struct {
	// TransportURL holds passwords, so it is never logged or quoted. The options in its query are not read here: they
	// are in the other fields.
	TransportURL string
	// Exchange is control_exchange.
	Exchange string
	// ServerTopic, if set, is one that the server listens on. Fanout exchanges are durable only if that topic's is.
	ServerTopic string
	// Name tells this client from others in the broker's list of connections.
	Name string
	// HeartbeatTimeout is how long a silent broker is waited for.
	HeartbeatTimeout time.Duration
	// MaxMessageSize bounds what is sent and what is decoded, in bytes.
	MaxMessageSize int
	// Prefetch bounds the messages of one queue that are held in this process.
	Prefetch int
	// CertificateLogin logs in by the TLS certificate instead of the URL's password.
	CertificateLogin bool
	Queues           Queues
	TLS              TLS
	// Dial, if set, makes the TCP connections.
	Dial     func(ctx context.Context, network, address string) (net.Conn, error)
	Observer Observer
}

// Observer is told what a connection does. Any function may be nil. They must not block.
type Observer struct {
	// Connected is called when a connection has been made, and when one has been lost or could not be made.
	Connected func(bool)
	// Called is called after each Call, possibly from several goroutines at once.
	Called func(method string, took time.Duration, err error)
	// Refused is called for each message that was received and could not be used in full. A request for a method or a
	// version that is not served has a *RemoteError.
	Refused func(err error)
}

// ErrUntrusted is the failure of a broker to show a certificate that TLS accepts.
var ErrUntrusted = errors.New("the broker is not trusted; check ssl_ca_file and the host in transport_url")

// TLS holds the ssl options. The broker's certificate must lead to CAFile, or else to the system's roots, and be for
// the host in the URL.
type TLS struct {
	Enabled                   bool
	CAFile, CertFile, KeyFile string
	// AnyCertificate accepts any broker, and AnyName one with a trusted certificate for another name.
	AnyCertificate, AnyName bool
}

const (
	defaultExchange  = "neutron"
	defaultHeartbeat = 60 * time.Second
	// defaultMaxMessageSize is RabbitMQ's own default.
	defaultMaxMessageSize = 128 << 20
	// defaultPrefetch leaves the backlog of a burst in the broker.
	defaultPrefetch = 128
)

// clientConfig reads the files anew, so that a renewed certificate is used from the next connection on.
func (t TLS) clientConfig(host string) (*tls.Config, error) {
	config := &tls.Config{ServerName: host, MinVersion: tls.VersionTLS12}
	if t.CertFile != "" {
		keyFile := t.KeyFile
		if keyFile == "" {
			keyFile = t.CertFile
		}
		pair, err := tls.LoadX509KeyPair(t.CertFile, keyFile)
		if err != nil {
			return nil, fmt.Errorf("load ssl_cert_file and ssl_key_file: %w", err)
		}
		config.Certificates = []tls.Certificate{pair}
	}
	if t.AnyCertificate {
		config.InsecureSkipVerify = true
		return config, nil
	}
	if t.CAFile != "" {
		pem, err := os.ReadFile(t.CAFile)
		if err != nil {
			return nil, fmt.Errorf("read ssl_ca_file: %w", err)
		}
		config.RootCAs = x509.NewCertPool()
		if !config.RootCAs.AppendCertsFromPEM(pem) {
			return nil, fmt.Errorf("ssl_ca_file %s holds no PEM certificate", t.CAFile)
		}
	}
	if t.AnyName {
		// crypto/tls has no switch for checking the chain without the name.
		config.InsecureSkipVerify = true
		config.VerifyConnection = func(state tls.ConnectionState) error {
			return verifyChain(state.PeerCertificates, config.RootCAs)
		}
	}
	return config, nil
}

func verifyChain(chain []*x509.Certificate, roots *x509.CertPool) error {
	if len(chain) == 0 {
		return errors.New("the broker sent no certificate")
	}
	intermediates := x509.NewCertPool()
	for _, certificate := range chain[1:] {
		intermediates.AddCert(certificate)
	}
	_, err := chain[0].Verify(x509.VerifyOptions{Roots: roots, Intermediates: intermediates})
	if err != nil {
		return &tls.CertificateVerificationError{UnverifiedCertificates: chain, Err: err}
	}
	return nil
}
