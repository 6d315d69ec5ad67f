//go:build e2e

package neutron

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"shunt/agent/oslo"
	"shunt/lab/labtest/controller"
)

func TestBrokerOverTLS(t *testing.T) {
	s := newSite(t)
	otherCA, _, err := controller.SelfSigned()
	s.Must(err)
	file := func(content string) string {
		path := filepath.Join(t.TempDir(), "ca.crt")
		s.Must(os.WriteFile(path, []byte(content), 0o600))
		return path
	}
	for name, c := range map[string]struct {
		tls     oslo.TLS
		refusal string
	}{
		"unverified":   {oslo.TLS{AnyCertificate: true}, ""},
		"known CA":     {oslo.TLS{CAFile: file(s.controller.BrokerCA), AnyName: true}, ""},
		"another CA":   {oslo.TLS{CAFile: file(otherCA), AnyName: true}, "unknown authority"},
		"another name": {oslo.TLS{CAFile: file(s.controller.BrokerCA)}, "cannot validate certificate for"},
	} {
		s.run(name, func(s site) {
			c.tls.Enabled = true
			client := s.startClient(oslo.Config{TransportURL: "rabbit://" + controller.Credentials + controller.BrokerTLSAddress, TLS: c.tls})
			if c.refusal == "" {
				s.AwaitThat("the server answers", func() error { return client.Call(s.Context(), serverIsAlive, nil) })
				return
			}
			s.AwaitThat("the broker is refused", func() error {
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
