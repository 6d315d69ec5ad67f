//go:build e2e

// Package neutron tests Shunt against a real neutron-server, MariaDB and RabbitMQ, beside the stock agents.
//
// All tests share one controller. Each brings its own nodes, networks and security groups.
package neutron

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/gophercloud/gophercloud/v2"
	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/networks"
	"golang.org/x/sync/errgroup"

	"shunt/lab"
)

// patience bounds each wait. It allows for a busy machine.
var patience = 2 * time.Minute

const (
	apiURL        = "http://10.90.0.1:9696"
	brokerAddress = "10.90.0.1:5672"
	// brokerPassword needs percent-encoding in a URL.
	brokerPassword = "s3cr@t"
	credentials    = "lab:s3cr%40t@"
	transportURL   = "rabbit://" + credentials + brokerAddress + "/"

	commonConfigPath = lab.StateDir + "/neutron.conf"
	serverConfigPath = lab.StateDir + "/server.conf"
	databaseSocket   = lab.StateDir + "/mysql.sock"
)

const commonConfig = `[DEFAULT]
host = %s
state_path = ` + lab.StateDir + `
transport_url = %s
core_plugin = ml2
[oslo_concurrency]
lock_path = ` + lab.StateDir + `/lock
[agent]
root_helper = sudo neutron-rootwrap /etc/neutron/rootwrap.conf
root_helper_daemon = sudo neutron-rootwrap-daemon /etc/neutron/rootwrap.conf
[privsep]
thread_pool_size = 64
`

// Without automatic scheduling, an agent does not adopt what earlier tests have left behind. No node is on
// the physical network "elsewhere".
const serverConfig = `[DEFAULT]
auth_strategy = noauth
bind_host = 10.90.0.1
api_paste_config = /etc/neutron/api-paste.ini
api_workers = 1
rpc_workers = 1
service_plugins = router,qos,port_forwarding,trunk,segments
router_auto_schedule = false
network_auto_schedule = false
notify_nova_on_port_status_changes = false
# Without either kind of notice, Zed fails to make a migrating port ACTIVE. None is sent: no device_id is a UUID.
notify_nova_on_port_data_changes = true
[database]
connection = mysql+pymysql://root@localhost/neutron?unix_socket=` + databaseSocket + `
[quotas]
quota_driver = neutron.db.quota.driver_null.DbQuotaDriverNull
[ml2]
type_drivers = local,flat,vlan,vxlan,gre,geneve
tenant_network_types = vxlan
mechanism_drivers = openvswitch,l2population
extension_drivers = port_security,qos
[ml2_type_flat]
flat_networks = external
[ml2_type_vlan]
network_vlan_ranges = external:100:199,elsewhere:100:109
[ml2_type_vxlan]
vni_ranges = 1:300
[ml2_type_gre]
tunnel_id_ranges = 1:20
[ml2_type_geneve]
vni_ranges = 1:20
`

// serverLauncher runs neutron-server with fewer garbage collections. The suite mostly waits for the server's processor.
var serverLauncher = "import gc, runpy; gc.set_threshold(100000); runpy.run_path('/usr/bin/neutron-server', run_name='__main__')"

const brokerConfig = `listeners.tcp.1 = ` + brokerAddress + `
listeners.ssl.1 = ` + brokerTLSAddress + `
ssl_options.certfile = ` + lab.StateDir + `/broker.crt
ssl_options.keyfile = ` + lab.StateDir + `/broker.key
default_user = lab
default_pass = ` + brokerPassword + `
log.console = true
log.file = false
`

// cloud is a lab with a controller in it.
type cloud struct {
	*lab.Lab
	controller     *lab.Host
	server, broker *lab.Process
	api            *gophercloud.ServiceClient
	// brokerCA is the broker's self-signed certificate, as PEM.
	brokerCA string

	nodes    int
	external *network
}

var shared *cloud

func TestMain(m *testing.M) {
	code := m.Run()
	if shared != nil {
		shared.Close()
	}
	os.Exit(code)
}

var startShared = sync.OnceValue(func() error {
	l, err := lab.New()
	if err != nil {
		return err
	}
	shared = &cloud{Lab: l}
	ctx, cancel := context.WithTimeout(context.Background(), 3*patience)
	defer cancel()
	if err := shared.start(ctx); err != nil {
		var logs strings.Builder
		l.WriteLogs(&logs, 20)
		return fmt.Errorf("start the controller (scripts/install-packages test installs its parts): %w\n%s", err, &logs)
	}
	return nil
})

func (c *cloud) start(ctx context.Context) (err error) {
	if c.controller, err = c.AddHost("controller"); err != nil {
		return err
	}
	c.api = &gophercloud.ServiceClient{
		ProviderClient: &gophercloud.ProviderClient{
			HTTPClient: http.Client{Transport: &http.Transport{DialContext: c.controller.Dial}, Timeout: patience},
		},
		Endpoint: apiURL + "/", ResourceBase: apiURL + "/v2.0/",
	}
	if inGuest() {
		return c.relay()
	}
	var key string
	if c.brokerCA, key, err = selfSigned(); err != nil {
		return err
	}
	for path, content := range map[string]string{
		commonConfigPath:                fmt.Sprintf(commonConfig, c.controller.Name, transportURL),
		serverConfigPath:                serverConfig,
		lab.StateDir + "/rabbitmq.conf": brokerConfig,
		lab.StateDir + "/broker.crt":    c.brokerCA,
		lab.StateDir + "/broker.key":    key,
	} {
		if err := c.controller.WriteFile(path, content); err != nil {
			return err
		}
	}
	var group errgroup.Group
	group.Go(func() error { return c.startBroker(ctx) })
	group.Go(func() error { return c.startDatabase(ctx) })
	if err := group.Wait(); err != nil {
		return err
	}
	return c.startServer(ctx)
}

func (c *cloud) startServer(ctx context.Context) (err error) {
	c.server, err = c.controller.Start("neutron-server",
		"/usr/bin/python3", "-c", serverLauncher, "--config-file", commonConfigPath, "--config-file", serverConfigPath)
	if err != nil {
		return err
	}
	return awaitProcess(ctx, c.server, func() error {
		_, err := networks.List(c.api, nil).AllPages(ctx)
		return err
	})
}

func (c *cloud) startBroker(ctx context.Context) (err error) {
	// Debian's /usr/sbin/rabbitmq-server would switch to a user whose home is on the machine's disk.
	c.broker, err = c.controller.Start("rabbitmq",
		"RABBITMQ_CONFIG_FILE="+lab.StateDir+"/rabbitmq.conf", "RABBITMQ_MNESIA_BASE="+lab.StateDir+"/rabbitmq",
		"RABBITMQ_LOG_BASE="+lab.StateDir, "RABBITMQ_ENABLED_PLUGINS_FILE="+lab.StateDir+"/plugins",
		"ERL_CRASH_DUMP_SECONDS=0", "/usr/lib/rabbitmq/bin/rabbitmq-server")
	if err != nil {
		return err
	}
	return awaitProcess(ctx, c.broker, func() (err error) {
		var conn net.Conn
		if conn, err = c.controller.Dial(ctx, "tcp", brokerAddress); err != nil {
			return err
		}
		return conn.Close()
	})
}

func (c *cloud) rabbitmqctl(ctx context.Context, args ...string) (string, error) {
	return c.controller.Run(ctx, append([]string{"/usr/lib/rabbitmq/bin/rabbitmqctl", "--silent"}, args...)...)
}

func (c *cloud) startDatabase(ctx context.Context) error {
	options := []string{"--no-defaults", "--user=root", "--datadir=" + lab.StateDir + "/mysql", "--tmpdir=" + lab.StateDir,
		"--innodb-log-file-size=16M", "--innodb-flush-log-at-trx-commit=0", "--debug-no-sync"}
	if _, err := c.controller.Run(ctx, append(append([]string{"mariadb-install-db"}, options...), "--skip-test-db")...); err != nil {
		return err
	}
	database, err := c.controller.Start("mariadb",
		append(append([]string{"mariadbd"}, options...), "--skip-networking", "--socket="+databaseSocket)...)
	if err != nil {
		return err
	}
	if err := awaitProcess(ctx, database, func() error {
		_, err := c.controller.Run(ctx, "mariadb", "--no-defaults", "-S", databaseSocket,
			"-e", "create database neutron character set utf8")
		return err
	}); err != nil {
		return err
	}
	_, err = c.controller.Run(ctx,
		"neutron-db-manage", "--config-file", commonConfigPath, "--config-file", serverConfigPath, "upgrade", "heads")
	return err
}

// sql goes behind the server's back.
func (c *cloud) sql(ctx context.Context, statements string) (string, error) {
	return c.controller.Run(ctx, "mariadb", "--no-defaults", "-S", databaseSocket, "--skip-column-names", "neutron", "-e", statements)
}

// awaitProcess is lab.Await that gives up when the process ends.
func awaitProcess(ctx context.Context, p *lab.Process, check func() error) error {
	return lab.Await(ctx, func() error {
		if err := p.Exited(); err != nil {
			return err
		}
		return check()
	})
}

// site is one test's hold on the shared cloud. Its methods fail the test instead of returning errors.
type site struct {
	*cloud
	testing.TB
}

func newSite(t testing.TB) site {
	t.Helper()
	if err := startShared(); err != nil {
		t.Fatal(err)
	}
	s := site{shared, t}
	if !inGuest() {
		s.showLogOnFailure(s.server)
	}
	return s
}

func (s site) run(name string, test func(site)) {
	s.TB.(*testing.T).Run(name, func(t *testing.T) { test(site{s.cloud, t}) })
}

func (s site) showLogOnFailure(p *lab.Process) {
	s.Cleanup(func() {
		if s.Failed() {
			lines := strings.SplitAfter(p.Log(), "\n")
			s.Logf("--- %s\n%s", p, strings.Join(lines[max(0, len(lines)-30):], ""))
		}
	})
}

func (s site) check(err error) {
	s.Helper()
	if err != nil {
		s.Fatal(err)
	}
}

// await paces its checks, because most of them load the server that is being waited for.
func (s site) await(what string, check func() error) {
	s.Helper()
	ctx, cancel := context.WithTimeout(s.Context(), patience)
	defer cancel()
	pace := time.NewTicker(200 * time.Millisecond)
	defer pace.Stop()
	if err := lab.Await(ctx, func() error {
		err := check()
		if err != nil {
			<-pace.C
		}
		return err
	}); err != nil {
		s.Fatalf("wait until %s: %v", what, err)
	}
}

// must turns a value and an error into the value, as in must(f())(t).
func must[T any](value T, err error) func(testing.TB) T {
	return func(t testing.TB) T {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
		return value
	}
}

// equal is a check for await.
func equal[T comparable](got, want T) error {
	if got != want {
		return fmt.Errorf("got %v, want %v", got, want)
	}
	return nil
}
