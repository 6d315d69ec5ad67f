//go:build e2e

package check

import (
	"crypto/tls"
	"encoding/pem"
	"io"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"shunt/lab/labtest"
)

// The broker here ends once a client has begun to speak AMQP, which is what would give it the password.
func TestOnlyATrustedBrokerIsSpokenTo(t *testing.T) {
	// Its certificate is for 127.0.0.1, and not for localhost.
	server := httptest.NewTLSServer(nil)
	server.Close()
	listener, err := tls.Listen("tcp", "127.0.0.1:0", server.TLS)
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	var spoken atomic.Bool
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			if _, err := io.ReadFull(conn, make([]byte, len("AMQP"))); err == nil {
				spoken.Store(true)
			}
			conn.Close()
		}
	}()
	_, port, _ := strings.Cut(listener.Addr().String(), ":")
	dir := t.TempDir()
	write := func(name, text string) string {
		if err := os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
		return filepath.Join(dir, name)
	}
	ca := write("ca.pem", string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw})))
	const anyName = "\nssl_enforce_hostname_verification = false"

	for name, c := range map[string]struct {
		host, options, systemRoots string
		trusted                    bool
	}{
		"an unknown issuer":               {host: "127.0.0.1"},
		"an unknown issuer, any name":     {host: "127.0.0.1", options: anyName},
		"a system root":                   {host: "127.0.0.1", systemRoots: ca, trusted: true},
		"a system root, and another name": {host: "localhost", systemRoots: ca},
		"the CA file":                     {host: "127.0.0.1", options: "ssl_ca_file = " + ca, trusted: true},
		"the CA file, and another name":   {host: "localhost", options: "ssl_ca_file = " + ca},
		"the CA file, any name":           {host: "localhost", options: "ssl_ca_file = " + ca + anyName, trusted: true},
		"unchecked on request":            {host: "localhost", options: "[shunt]\nverify_broker = false", trusted: true},
	} {
		spoken.Store(false)
		config := write("agent.conf", "[DEFAULT]\ntransport_url = rabbit://u:p@"+c.host+":"+port+"/\nstate_path = "+dir+
			"\n[ovs]\novsdb_timeout = 1\novsdb_connection = unix:"+dir+"/none\n[shunt]\novs_run_dir = "+dir+
			"\n[oslo_messaging_rabbit]\nssl = true\n"+c.options)
		check := exec.CommandContext(t.Context(), labtest.Binary(t), "check", "--agent", "l3-agent", "--config-file", config)
		check.Env = append(os.Environ(), "SSL_CERT_FILE="+c.systemRoots)
		output, _ := check.CombinedOutput() // It fails in any case: there is no server and no Open vSwitch.
		if spoken.Load() != c.trusted || strings.Contains(string(output), "verify_broker = false connects unchecked") == c.trusted {
			t.Errorf("%s: spoke to the broker: %t, want %t:\n%s", name, spoken.Load(), c.trusted, output)
		}
	}
}
