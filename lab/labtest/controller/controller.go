// Package controller runs neutron-server, MariaDB and RabbitMQ on a host of a lab. It takes them from the system that the
// test runs on, which scripts/release provides.
package controller

import (
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"net/http"
	"time"

	"github.com/gophercloud/gophercloud/v2"
	"golang.org/x/sync/errgroup"

	"shunt/lab"
)

// Where the services listen, and the files that they read.
const (
	APIURL           = "http://10.90.0.1:9696"
	BrokerAddress    = "10.90.0.1:5672"
	BrokerTLSAddress = "10.90.0.1:5671"
	// BrokerPassword needs percent-encoding in a URL.
	BrokerPassword = "s3cr@t"
	Credentials    = "lab:s3cr%40t@"
	TransportURL   = "rabbit://" + Credentials + BrokerAddress + "/"

	CommonConfigPath = lab.StateDir + "/neutron.conf"
	serverConfigPath = lab.StateDir + "/server.conf"
	DatabaseSocket   = lab.StateDir + "/mysql.sock"
)

// CommonConfig is for every host. It takes the host's name and a transport URL.
const CommonConfig = `[DEFAULT]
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

const brokerConfig = `listeners.tcp.1 = ` + BrokerAddress + `
listeners.ssl.1 = ` + BrokerTLSAddress + `
ssl_options.certfile = ` + lab.StateDir + `/broker.crt
ssl_options.keyfile = ` + lab.StateDir + `/broker.key
default_user = lab
default_pass = ` + BrokerPassword + `
log.console = true
log.file = false
`

// Controller is a host for Neutron's services. It must be its lab's first.
type Controller struct {
	*lab.Host
	// Server is the part of neutron-server that answers the agents.
	Server, Broker *lab.Process
	API            *gophercloud.ServiceClient
	// BrokerCA is the broker's self-signed certificate, as PEM.
	BrokerCA string

	patience time.Duration
	// serverParts has Server, and what a later release runs beside it.
	serverParts []*lab.Process
}

// Add adds a controller on which nothing runs yet. patience bounds each request to the API.
func Add(l *lab.Lab, patience time.Duration) (*Controller, error) {
	host, err := l.AddHost("controller")
	return &Controller{Host: host, patience: patience}, err
}

// StartAll starts the database, the broker and the server, and waits until the API answers.
func (c *Controller) StartAll(ctx context.Context) (err error) {
	c.API = &gophercloud.ServiceClient{
		ProviderClient: &gophercloud.ProviderClient{
			HTTPClient: http.Client{Transport: &http.Transport{DialContext: c.Dial}, Timeout: c.patience},
		},
		Endpoint: APIURL + "/", ResourceBase: APIURL + "/v2.0/",
		// The tests also stand in for Nova, and later releases let only a service change a port's binding.
		MoreHeaders: map[string]string{"X-Roles": "admin,service"},
	}
	if InGuest() {
		return c.relay()
	}
	if Release() == 0 {
		return errors.New("this system has no Neutron; run the test with scripts/release")
	}
	var key string
	if c.BrokerCA, key, err = SelfSigned(); err != nil {
		return err
	}
	for path, content := range map[string]string{
		CommonConfigPath:                fmt.Sprintf(CommonConfig, c.Name, TransportURL),
		serverConfigPath:                serverConfig(),
		lab.StateDir + "/rabbitmq.conf": brokerConfig,
		lab.StateDir + "/broker.crt":    c.BrokerCA,
		lab.StateDir + "/broker.key":    key,
	} {
		if err := c.WriteFile(path, content); err != nil {
			return err
		}
	}
	var group errgroup.Group
	group.Go(func() error { return c.StartBroker(ctx) })
	group.Go(func() error { return c.startDatabase(ctx) })
	if err := group.Wait(); err != nil {
		return err
	}
	return c.StartServer(ctx)
}

// StartBroker starts RabbitMQ with the file rabbitmq.conf of lab.StateDir, and waits until it listens.
func (c *Controller) StartBroker(ctx context.Context) (err error) {
	c.Broker, err = c.StartBrokerNode("rabbitmq", lab.StateDir+"/rabbitmq.conf")
	if err != nil {
		return err
	}
	return c.AwaitListener(ctx, c.Broker, BrokerAddress)
}

// AwaitListener waits until a process accepts TCP connections on an address.
func (c *Controller) AwaitListener(ctx context.Context, p *lab.Process, address string) error {
	return AwaitProcess(ctx, p, func() error {
		conn, err := c.Dial(ctx, "tcp", address)
		if err != nil {
			return err
		}
		return conn.Close()
	})
}

// StartBrokerNode starts RabbitMQ with a configuration file and further variables, and does not wait.
func (c *Controller) StartBrokerNode(name, config string, variables ...string) (*lab.Process, error) {
	// Debian's /usr/sbin/rabbitmq-server would switch to a user whose home is on the machine's disk.
	return c.Start(name, append(variables, "RABBITMQ_CONFIG_FILE="+config, "RABBITMQ_MNESIA_BASE="+lab.StateDir+"/"+name,
		"RABBITMQ_LOG_BASE="+lab.StateDir, "RABBITMQ_ENABLED_PLUGINS_FILE="+lab.StateDir+"/plugins",
		"ERL_CRASH_DUMP_SECONDS=0", "/usr/lib/rabbitmq/bin/rabbitmq-server")...)
}

// Rabbitmqctl runs that program.
func (c *Controller) Rabbitmqctl(ctx context.Context, args ...string) (string, error) {
	return c.Run(ctx, append([]string{"/usr/lib/rabbitmq/bin/rabbitmqctl", "--silent"}, args...)...)
}

func (c *Controller) startDatabase(ctx context.Context) error {
	options := []string{"--no-defaults", "--user=root", "--datadir=" + lab.StateDir + "/mysql", "--tmpdir=" + lab.StateDir,
		"--innodb-log-file-size=16M", "--innodb-flush-log-at-trx-commit=0", "--debug-no-sync"}
	if _, err := c.Run(ctx, append(append([]string{"mariadb-install-db"}, options...), "--skip-test-db")...); err != nil {
		return err
	}
	database, err := c.Start("mariadb",
		append(append([]string{"mariadbd"}, options...), "--skip-networking", "--socket="+DatabaseSocket)...)
	if err != nil {
		return err
	}
	if err := AwaitProcess(ctx, database, func() error {
		_, err := c.Run(ctx, "mariadb", "--no-defaults", "-S", DatabaseSocket,
			"-e", "create database neutron character set utf8")
		return err
	}); err != nil {
		return err
	}
	_, err = c.Run(ctx,
		"neutron-db-manage", "--config-file", CommonConfigPath, "--config-file", serverConfigPath, "upgrade", "heads")
	return err
}

// SQL goes behind the server's back.
func (c *Controller) SQL(ctx context.Context, statements string) (string, error) {
	return c.Run(ctx, "mariadb", "--no-defaults", "-S", DatabaseSocket, "--skip-column-names", "neutron", "-e", statements)
}

// AwaitProcess is lab.Await that gives up when the process ends.
func AwaitProcess(ctx context.Context, p *lab.Process, check func() error) error {
	return lab.Await(ctx, func() error {
		if err := p.Exited(); err != nil {
			return err
		}
		return check()
	})
}

// SelfSigned returns a certificate and its key. The name in it is not the one that the broker is dialled by.
func SelfSigned() (certificate, key string, err error) {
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
