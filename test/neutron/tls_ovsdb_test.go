//go:build e2e

package neutron

import (
	"cmp"
	"fmt"
	"testing"

	"shunt/agent/config"
	"shunt/agent/ovs"
	"shunt/lab"
	"shunt/lab/labtest"
)

func TestOVSDBOverTLS(t *testing.T) {
	s := newBareSite(t)
	ours, theirs := s.newPKI("ours"), s.newPKI("theirs")
	const database, path = lab.StateDir + "/tls.db", lab.StateDir + "/tls.ini"
	labtest.Value(s.controller.Run(t.Context(), "ovsdb-tool", "create", database, "/usr/share/openvswitch/vswitch.ovsschema"))(t)
	labtest.Value(s.controller.Run(t.Context(), "ovsdb-tool", "transact", database,
		`["Open_vSwitch", {"op": "insert", "table": "Bridge", "row": {"name": "br-tls"}, "uuid-name": "b"},
		  {"op": "insert", "table": "Open_vSwitch", "row": {"bridges": ["named-uuid", "b"]}}]`))(t)
	server := labtest.Value(s.controller.Start("ovsdb-server", "ovsdb-server", database, "--unixctl=none", "--remote=pssl:6640:127.0.0.1",
		"--private-key", ours.key, "--certificate", ours.certificate, "--ca-cert", ours.ca))(t)

	connect := func(files pki) error {
		s.Must(s.controller.WriteFile(path, fmt.Sprintf(
			"[ovs]\novsdb_connection = ssl:127.0.0.1:6640\nssl_ca_cert_file = %s\nssl_cert_file = %s\nssl_key_file = %s\n",
			s.controller.Path(files.ca), s.controller.Path(files.certificate), s.controller.Path(files.key))))
		db := ovs.NewDB(labtest.Value(labtest.Value(config.Load([]config.Source{{Path: s.controller.Path(path)}}))(t).OVS())(t))
		defer db.Close()
		err := s.controller.Do(func() error { return db.Connect(t.Context()) })
		_, found := db.Bridge("br-tls")
		return cmp.Or(err, labtest.Equal(found, true))
	}
	s.AwaitThat("the database is read", func() error { return cmp.Or(server.Exited(), connect(ours)) })
	s.Must(labtest.Contains(fmt.Sprint(connect(pki{theirs.ca, ours.certificate, ours.key})), "unknown authority"))
	if connect(pki{ours.ca, theirs.certificate, theirs.key}) == nil {
		t.Error("a stranger's certificate was let in")
	}
}
