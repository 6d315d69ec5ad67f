//go:build e2e

package neutron

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"shunt/agent/oslo"
)

const brokerTLSAddress = "10.90.0.1:5671"

// selfSigned returns a certificate and its key. The name in it is not the one that the broker is dialled by.
func selfSigned() (certificate, key string, err error) {
	private, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return "", "", err
	}
	template := &x509.Certificate{DNSNames: []string{"broker.invalid"}, NotAfter: time.Now().Add(24 * time.Hour)}
	certificateDER, err := x509.CreateCertificate(rand.Reader, template, template, &private.PublicKey, private)
	if err != nil {
		return "", "", err
	}
	keyDER, err := x509.MarshalPKCS8PrivateKey(private)
	return string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certificateDER})),
		string(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: keyDER})), err
}

func TestBrokerOverTLS(t *testing.T) {
	s := newSite(t)
	otherCA, _, err := selfSigned()
	s.check(err)
	file := func(content string) string {
		path := filepath.Join(t.TempDir(), "ca.crt")
		s.check(os.WriteFile(path, []byte(content), 0o600))
		return path
	}
	for name, c := range map[string]struct {
		tls     oslo.TLS
		refusal string
	}{
		"unverified":   {oslo.TLS{AnyCertificate: true}, ""},
		"known CA":     {oslo.TLS{CAFile: file(s.brokerCA), AnyName: true}, ""},
		"another CA":   {oslo.TLS{CAFile: file(otherCA), AnyName: true}, "unknown authority"},
		"another name": {oslo.TLS{CAFile: file(s.brokerCA)}, "cannot validate certificate for"},
	} {
		s.run(name, func(s site) {
			c.tls.Enabled = true
			client := s.startClient(oslo.Config{TransportURL: "rabbit://" + credentials + brokerTLSAddress, TLS: c.tls})
			if c.refusal == "" {
				s.await("the server answers", func() error { return client.Call(s.Context(), serverIsAlive, nil) })
				return
			}
			s.await("the broker is refused", func() error {
				if err := client.Err(); err == nil {
					s.Fatal("connected")
				} else if !strings.Contains(err.Error(), c.refusal) {
					return err
				}
				return nil
			})
		})
	}
}
