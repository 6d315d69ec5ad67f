//go:build e2e

package check

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"errors"
	"io"
	"os"
	"strings"

	"shunt/lab"
)

const (
	secret = "hunter2"
	// secretive has the secret wherever a deployment, or a slip of the hand, puts one. Nothing dials the addresses.
	secretive = `[DEFAULT]
# the old password was hunter2
transport_url = rabbit://neutron:hunter2@broker.invalid/
rabbit_word = hunter2
metadata_proxy_shared_secret = hunter2
control_exchange = neutron
  password = hunter2
hunter2@broker.invalid:5672/
[database]
connection = mysql+pymysql://neutron:hunter2@database.invalid/neutron
[some_vendor]
magic = hunter2
[oslo_messaging_notifications]
transport_url = rabbit://neutron:hunter2@broker.invalid/
`
)

func testBundle(n operator) {
	const config, archive = lab.StateDir + "/secretive.conf", lab.StateDir + "/bundle.tar.gz"
	n.Must(n.WriteFile(config, secretive))
	n.sh(`ovs-vsctl set Interface br-ex options:psk=hunter2 'external_ids:api-token="a, hunter2"'`)
	defer n.sh("ovs-vsctl clear Interface br-ex options external_ids")
	command := n.shunt("bundle --config-file " + lab.ConfigPath + " --config-file " + config + " --topology " + lab.TopologyPath + " --output " + archive)
	output, succeeded := n.Try(n.Namespace, append([]string{"OS_DEFAULT__TRANSPORT_URL=rabbit://neutron:hunter2@broker.invalid/"}, command...)...)
	if !succeeded || strings.Contains(output, "not collected") || strings.Contains(output, "incomplete") {
		n.Fatal(output)
	}

	parts := n.unpack(archive)
	for name, want := range map[string]string{
		"manifest.json":               "l3-agent/heap.pprof",
		"versions.txt":                "Linux version",
		"configuration.txt":           "[ovs] bridge_mappings = external:br-ex",
		"topology.yaml":               "203.0.113.12",
		"l2-agent/status.json":        "tapweb",
		"l3-agent/status.json":        "edge",
		"l2-agent/goroutine.pprof":    "shunt/agent/l2",
		"l3-agent/goroutine.pprof":    "shunt/agent/l3",
		"l2-agent/heap.pprof":         "inuse_space",
		"l2-agent/cpu.pprof":          "nanoseconds",
		"ovs/database.txt":            "psk=(hidden)",
		"ovs/flows/br-int.txt":        "tp_dst=443",
		"maps/fill.json":              "macs",
		"maps/macs.json":              "key",
		"network.txt":                 "10.91.0.1/24",
		"namespaces/qrouter-edge.txt": "--to-destination 10.1.0.12",
	} {
		if !strings.Contains(parts[name], want) {
			n.Errorf("%s lacks %q:\n%.500q", name, want, parts[name])
		}
	}
	parts["the output"] = output
	for name, content := range parts {
		if i := strings.Index(content, secret); i >= 0 {
			n.Errorf("%s holds the secret: %.100q", name, content[max(0, i-50):])
		}
	}

	output, succeeded = n.Try(n.Namespace, command...)
	if n.expect(output, "file exists"); succeeded || len(n.unpack(archive)) == 0 {
		n.Error("an archive that existed was not left alone")
	}
}

func testBundleOfABrokenNode(n operator) {
	const config, archive = lab.StateDir + "/broken.conf", lab.StateDir + "/broken.tar.gz"
	n.Must(n.WriteFile(config, "[DEFAULT]\nhunter2\n"))
	output, succeeded := n.Try(n.Namespace, append([]string{"OVS_RUNDIR=/run/none", "OS_FASTPATH__PIN_PATH=/run/none"},
		n.shunt("bundle --run-dir /run/none --config-file "+config+" --output "+archive)...)...)
	if !succeeded {
		n.Fatal(output)
	}
	parts := n.unpack(archive)
	for _, list := range []string{output, parts["manifest.json"]} {
		n.expect(list, "broken.conf:2", "l2-agent is not running", "find ovs-vswitchd", "no fast path is loaded")
		if strings.Contains(list, secret) {
			n.Errorf("the secret is quoted:\n%s", list)
		}
	}
	n.expect(parts["namespaces/qrouter-edge.txt"], "203.0.113.2/24")
}

// unpack returns an archive's files by name, with the profiles decompressed too.
func (n operator) unpack(path string) map[string]string {
	n.Helper()
	info, err := os.Stat(n.Path(path))
	if n.Must(err); info.Mode() != 0o600 {
		n.Errorf("the archive has mode %v", info.Mode())
	}
	compressed, err := os.ReadFile(n.Path(path))
	n.Must(err)
	parts := map[string]string{}
	for archive := tar.NewReader(bytes.NewReader(n.gunzip(compressed))); ; {
		header, err := archive.Next()
		if errors.Is(err, io.EOF) {
			return parts
		}
		n.Must(err)
		content, err := io.ReadAll(archive)
		if n.Must(err); strings.HasSuffix(header.Name, ".pprof") {
			content = n.gunzip(content)
		}
		parts[strings.TrimPrefix(header.Name, "shunt-bundle/")] = string(content)
	}
}

func (n operator) gunzip(compressed []byte) []byte {
	n.Helper()
	reader, err := gzip.NewReader(bytes.NewReader(compressed))
	n.Must(err)
	content, err := io.ReadAll(reader)
	n.Must(err)
	return content
}
