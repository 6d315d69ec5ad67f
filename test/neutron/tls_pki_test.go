//go:build e2e

package neutron

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"net"
	"time"

	"shunt/lab"
	"shunt/lab/labtest"
)

// pki names the files of an authority, and of a certificate that it has issued to the user lab at the controller's
// address. The paths are those on the controller.
type pki struct{ ca, certificate, key string }

func (s site) newPKI(name string) pki {
	s.Helper()
	files := pki{lab.StateDir + "/" + name + "-ca.crt", lab.StateDir + "/" + name + ".crt", lab.StateDir + "/" + name + ".key"}
	write := func(path, kind string, der []byte) {
		s.Must(s.controller.WriteFile(path, string(pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: der}))))
	}
	caKey, key := labtest.Value(ecdsa.GenerateKey(elliptic.P256(), rand.Reader))(s), labtest.Value(ecdsa.GenerateKey(elliptic.P256(), rand.Reader))(s)
	from, until := time.Now().Add(-time.Hour), time.Now().Add(24*time.Hour)
	ca := &x509.Certificate{
		Subject: pkix.Name{CommonName: name}, NotBefore: from, NotAfter: until,
		IsCA: true, BasicConstraintsValid: true, KeyUsage: x509.KeyUsageCertSign,
	}
	leaf := &x509.Certificate{
		Subject: pkix.Name{CommonName: "lab"}, NotBefore: from, NotAfter: until, IPAddresses: []net.IP{{10, 90, 0, 1}},
	}
	write(files.ca, "CERTIFICATE", labtest.Value(x509.CreateCertificate(rand.Reader, ca, ca, &caKey.PublicKey, caKey))(s))
	write(files.certificate, "CERTIFICATE", labtest.Value(x509.CreateCertificate(rand.Reader, leaf, ca, &key.PublicKey, caKey))(s))
	write(files.key, "PRIVATE KEY", labtest.Value(x509.MarshalPKCS8PrivateKey(key))(s))
	return files
}
