package ovs

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"net"
	"os"

	"shunt/agent/model"
)

// dialTLS reads the files anew, so that a renewed certificate is used from the next connection on.
func dialTLS(ctx context.Context, address string, files model.TLSFiles) (net.Conn, error) {
	pair, err := tls.LoadX509KeyPair(files.Certificate, files.Key)
	if err != nil {
		return nil, fmt.Errorf("load [ovs] ssl_cert_file and ssl_key_file: %w", err)
	}
	authority, err := os.ReadFile(files.CA)
	if err != nil {
		return nil, fmt.Errorf("read [ovs] ssl_ca_cert_file: %w", err)
	}
	trusted := x509.VerifyOptions{
		Roots: x509.NewCertPool(), Intermediates: x509.NewCertPool(), KeyUsages: []x509.ExtKeyUsage{x509.ExtKeyUsageAny},
	}
	if !trusted.Roots.AppendCertsFromPEM(authority) {
		return nil, fmt.Errorf("[ovs] ssl_ca_cert_file %s holds no PEM certificate", files.CA)
	}
	dialer := tls.Dialer{Config: &tls.Config{
		Certificates: []tls.Certificate{pair},
		MinVersion:   tls.VersionTLS12,
		// Open vSwitch's own clients check the issuer and no name, and ovs-pki puts no address into a certificate.
		InsecureSkipVerify: true,
		VerifyConnection: func(state tls.ConnectionState) error {
			for _, certificate := range state.PeerCertificates[1:] {
				trusted.Intermediates.AddCert(certificate)
			}
			_, err := state.PeerCertificates[0].Verify(trusted)
			return err
		},
	}}
	return dialer.DialContext(ctx, "tcp", address)
}
