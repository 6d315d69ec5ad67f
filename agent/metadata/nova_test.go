package metadata

import (
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"testing"

	"shunt/agent/model"
)

func TestHTTPS(t *testing.T) {
	nova := httptest.NewUnstartedServer(http.HandlerFunc(echo))
	nova.TLS, nova.Config.ErrorLog = &tls.Config{ClientAuth: tls.RequireAnyClientCert}, log.New(io.Discard, "", 0)
	nova.StartTLS()
	defer nova.Close()
	write := func(kind string, der []byte) string {
		path := filepath.Join(t.TempDir(), "file.pem")
		must(t, os.WriteFile(path, pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: der}), 0o600))
		return path
	}
	der, err := x509.MarshalPKCS8PrivateKey(nova.TLS.Certificates[0].PrivateKey)
	must(t, err)
	certificate, key := write("CERTIFICATE", nova.Certificate().Raw), write("PRIVATE KEY", der)

	for name, c := range map[string]struct {
		change func(*model.NovaSettings)
		status int
	}{
		"all is well":           {func(*model.NovaSettings) {}, 200},
		"an unknown authority":  {func(s *model.NovaSettings) { s.TLS.CA = "" }, 503},
		"another name":          {func(s *model.NovaSettings) { s.Host = "localhost" }, 503},
		"insecure":              {func(s *model.NovaSettings) { s.TLS.CA, s.Insecure = "", true }, 200},
		"no client certificate": {func(s *model.NovaSettings) { s.TLS.Certificate = "" }, 503},
	} {
		t.Run(name, func(t *testing.T) {
			settings := settingsFor(nova)
			settings.TLS = model.TLSFiles{CA: certificate, Certificate: certificate, Key: key}
			c.change(&settings)
			expectAnswer(t, run(t, directory{}, settings).send(get+fromProxy), c.status)
		})
	}
	for _, files := range []model.TLSFiles{{CA: key}, {CA: key + ".missing"}, {Certificate: certificate, Key: certificate}} {
		if _, err := NewNova(model.NovaSettings{Scheme: "https", TLS: files}); err == nil {
			t.Errorf("%+v is accepted", files)
		}
	}
}
