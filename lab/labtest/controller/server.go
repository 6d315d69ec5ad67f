package controller

import (
	"context"
	"fmt"
	"path/filepath"
	"sync"
	"time"

	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/networks"

	"shunt/lab"
)

// Zed is Neutron's major version in the oldest release that Shunt supports.
const Zed = 21

// Release returns the major version of this system's Neutron, such as 26 for 2025.1, or zero if it has none.
var Release = sync.OnceValue(func() (major int) {
	const prefix = "/usr/lib/python3/dist-packages/neutron-"
	if found, _ := filepath.Glob(prefix + "[0-9]*-info"); found != nil {
		_, _ = fmt.Sscanf(found[0], prefix+"%d", &major) // The pattern has matched a digit.
	}
	return major
})

const apiAddress = "10.90.0.1:9696"

// Domain is the one in which the server names ports.
const Domain = "cloud.example"

// Without automatic scheduling, an agent does not adopt what earlier tests have left behind. No node is on
// the physical network "elsewhere".
const serverOptions = `[DEFAULT]
auth_strategy = noauth
bind_host = 10.90.0.1
api_paste_config = /etc/neutron/api-paste.ini
dns_domain = ` + Domain + `.
api_workers = 1
rpc_workers = 1
service_plugins = router,qos,port_forwarding,trunk,segments,local_ip,metering,log%s
router_auto_schedule = false
network_auto_schedule = false
notify_nova_on_port_status_changes = false
# Without either kind of notice, Zed fails to make a migrating port ACTIVE. None is sent: no device_id is a UUID.
notify_nova_on_port_data_changes = true
[database]
connection = mysql+pymysql://root@localhost/neutron?unix_socket=` + DatabaseSocket + `
[quotas]
quota_driver = neutron.db.quota.driver_null.DbQuotaDriverNull
[ml2]
type_drivers = local,flat,vlan,vxlan,gre,geneve
tenant_network_types = vxlan
mechanism_drivers = openvswitch,l2population
extension_drivers = port_security,qos,dns%s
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

func serverConfig() string {
	plugins, providers := pluginOptions()
	if Release() == Zed {
		return fmt.Sprintf(serverOptions, plugins, "") + providers
	}
	return fmt.Sprintf(serverOptions, plugins, ",port_hints,port_hint_ovs_tx_steering") + providers
}

// ServerLauncher is Python that runs the program named by its first argument, with fewer garbage collections. The suite
// mostly waits for the server's processor.
var ServerLauncher = fewerCollections + "import runpy, sys; runpy.run_path(sys.argv.pop(1), run_name='__main__')"

const fewerCollections = "import gc; gc.set_threshold(100000); "

// serverCommands names each process of the server. The first answers the agents.
func serverCommands() [][]string {
	python := func(program string) []string {
		return []string{program, "/usr/bin/python3", "-c", ServerLauncher, "/usr/bin/" + program,
			"--config-file", CommonConfigPath, "--config-file", serverConfigPath}
	}
	if Release() == Zed {
		return [][]string{python("neutron-server")}
	}
	// Later releases have no server of their own, but a WSGI application and two kinds of worker.
	return [][]string{python("neutron-rpc-server"), python("neutron-periodic-workers"), {
		"neutron-api", "OS_NEUTRON_CONFIG_DIR=" + lab.StateDir, "OS_NEUTRON_CONFIG_FILES=" + CommonConfigPath + ";" + serverConfigPath,
		"uwsgi", "--plugin", "python3", "--master", "--lazy-apps", "--die-on-term", "--need-app", "--threads", "4",
		"--disable-logging", "--set", fmt.Sprint("start-time=", time.Now().Unix()), "--http-socket", apiAddress,
		"--add-header", "Connection: close", "--eval", fewerCollections + "from neutron.wsgi.api import application",
	}}
}

// StartServer starts neutron-server, and waits until the API answers.
func (c *Controller) StartServer(ctx context.Context) error {
	// A worker of a server that was killed may hold the port for a moment longer.
	if err := lab.Await(ctx, func() error {
		listener, err := c.Listen("tcp", apiAddress)
		if err != nil {
			return err
		}
		return listener.Close()
	}); err != nil {
		return err
	}
	c.serverParts = nil
	for _, command := range serverCommands() {
		part, err := c.Start(command[0], command[1:]...)
		if err != nil {
			return err
		}
		c.serverParts = append(c.serverParts, part)
	}
	c.Server = c.serverParts[0]
	return lab.Await(ctx, func() error {
		for _, part := range c.serverParts {
			if err := part.Exited(); err != nil {
				return err
			}
		}
		_, err := networks.List(c.API, nil).AllPages(ctx)
		return err
	})
}

// ServerParts returns the server's processes.
func (c *Controller) ServerParts() []*lab.Process { return c.serverParts }

// KillServer ends all of the server's processes at once.
func (c *Controller) KillServer() {
	for _, part := range c.serverParts {
		part.KillGroup()
	}
}
