package metadata

import (
	"bytes"
	"context"
	"crypto/hmac"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"encoding/hex"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"os"
	"strconv"
	"time"

	"shunt/agent/model"
)

// Nova is a client of Nova's metadata service.
type Nova struct {
	base      url.URL
	secret    []byte
	transport *http.Transport
}

const (
	maxIdleConnections = 32
	// idleTimeout is below the 5 s after which Apache closes a connection, perhaps just as it is used again.
	idleTimeout = 4 * time.Second
)

// NewNova reads the certificates, and dials nothing.
func NewNova(settings model.NovaSettings) (*Nova, error) {
	n := &Nova{
		base:   url.URL{Scheme: settings.Scheme, Host: net.JoinHostPort(settings.Host, strconv.Itoa(int(settings.Port)))},
		secret: settings.Secret,
		transport: &http.Transport{
			Proxy: http.ProxyFromEnvironment, DisableCompression: true, MaxResponseHeaderBytes: maxHeaders,
			MaxIdleConnsPerHost: maxIdleConnections, IdleConnTimeout: idleTimeout, TLSHandshakeTimeout: readTimeout,
		},
	}
	var err error
	if settings.Scheme == "https" {
		n.transport.TLSClientConfig, err = tlsConfig(settings)
	}
	return n, err
}

func tlsConfig(settings model.NovaSettings) (*tls.Config, error) {
	config := &tls.Config{MinVersion: tls.VersionTLS12, InsecureSkipVerify: settings.Insecure}
	files := settings.TLS
	if files.CA != "" && !settings.Insecure {
		pem, err := os.ReadFile(files.CA)
		if err != nil {
			return nil, fmt.Errorf("read auth_ca_cert: %w", err)
		}
		config.RootCAs = x509.NewCertPool()
		if !config.RootCAs.AppendCertsFromPEM(pem) {
			return nil, fmt.Errorf("auth_ca_cert %s holds no PEM certificate", files.CA)
		}
	}
	if files.Certificate == "" {
		return config, nil
	}
	// The files are read for each connection, so that a renewed certificate needs no restart.
	config.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) {
		pair, err := tls.LoadX509KeyPair(files.Certificate, files.Key)
		if err != nil {
			return nil, fmt.Errorf("load nova_client_cert and nova_client_priv_key: %w", err)
		}
		return &pair, nil
	}
	_, err := config.GetClientCertificate(nil)
	return config, err
}

func (n *Nova) String() string { return n.base.String() }

// ask sends none of the guest's headers, and takes only the path and the query from its URL.
func (n *Nova) ask(ctx context.Context, method string, asked *url.URL, body []byte, from netip.Addr, instance model.Instance) (*http.Response, error) {
	request, err := http.NewRequestWithContext(ctx, method, n.String(), bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	request.URL.Path, request.URL.RawPath, request.URL.RawQuery = asked.Path, asked.RawPath, asked.RawQuery
	signature := hmac.New(sha256.New, n.secret)
	signature.Write([]byte(instance.ID))
	request.Header.Set("X-Forwarded-For", from.String())
	request.Header.Set("X-Instance-ID", instance.ID)
	request.Header.Set("X-Tenant-ID", instance.Project)
	request.Header.Set("X-Instance-ID-Signature", hex.EncodeToString(signature.Sum(nil)))
	return n.transport.RoundTrip(request)
}

// Reach asks for the list of versions, which belongs to no instance. Any answer will do.
func (n *Nova) Reach(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, readTimeout)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, n.String()+"/", nil)
	if err != nil {
		return err
	}
	answer, err := n.transport.RoundTrip(request)
	if err != nil {
		return err
	}
	return answer.Body.Close()
}
