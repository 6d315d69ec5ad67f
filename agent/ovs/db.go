package ovs

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"time"

	"shunt/agent/backoff"
	"shunt/agent/model"
	"shunt/agent/ovs/vswitch"
)

const (
	database       = "Open_vSwitch"
	defaultTimeout = 10 * time.Second
	// managerPoll is how often a manager port that was just asked for is tried.
	managerPoll = 50 * time.Millisecond
)

// DB is a client of ovsdb-server that keeps a copy of the switch's configuration. It is safe for concurrent use.
//
// Methods that take a context connect when there is no connection. The others read the copy, which keeps its last
// contents while the server is away.
type DB struct {
	settings model.OVSSettings
	changed  chan struct{}
	readOnly bool

	connecting sync.Mutex
	conn       *rpcConn
	liveness   *liveness

	mu      sync.Mutex
	replica *replica
	changes Changes
	// advanced is closed and replaced at each update.
	advanced chan struct{}
}

// Changes says what is different since the last TakeChanges.
type Changes struct {
	// Interfaces names those that were added, changed or removed, or whose port was.
	Interfaces map[string]struct{}
	// Attached has the Neutron ports that have got a new interface or device, even if it is just like the last.
	Attached []model.PortID
	// Config says that a bridge, a QoS row, a queue or the System may have changed.
	Config bool
	// Reconnected says that the copy was loaded anew. Interfaces then has every old and new name.
	Reconnected bool
}

func (c *Changes) touch(name string) {
	if c.Interfaces == nil {
		c.Interfaces = map[string]struct{}{}
	}
	c.Interfaces[name] = struct{}{}
}

// attach notes whether a row, which was old or is new, connects its Neutron port to something else than before.
func (c *Changes) attach(old, row *interfaceRow) {
	id := row.ExternalIDs[vswitch.PortIDKey]
	if id == "" {
		return
	}
	// An internal port's device is made anew by a restart of ovs-vswitchd, which plugs nothing.
	if old == nil || old.ExternalIDs[vswitch.PortIDKey] != id || row.Type != "internal" && row.reopens(old) {
		c.Attached = append(c.Attached, model.PortID(id))
	}
}

// NewDB returns a client that is not connected yet.
func NewDB(settings model.OVSSettings) *DB {
	settings.Timeout = cmp.Or(settings.Timeout, defaultTimeout)
	return &DB{
		settings: settings, changed: make(chan struct{}, 1), liveness: newLiveness("ovsdb-server"),
		replica: newReplica(), advanced: make(chan struct{}),
	}
}

// NewReader returns a client that never writes to the server, not even to open its manager port.
func NewReader(settings model.OVSSettings) *DB {
	db := NewDB(settings)
	db.readOnly = true
	return db
}

// localSocket is where ovsdb-server listens whether or not its manager port is open.
func localSocket(settings model.OVSSettings) string { return filepath.Join(settings.RunDir, "db.sock") }

// Changed receives a value when TakeChanges has something new, and when the connection is lost.
func (db *DB) Changed() <-chan struct{} { return db.changed }

// TakeChanges returns what has changed since it was last called.
func (db *DB) TakeChanges() Changes {
	db.mu.Lock()
	defer db.mu.Unlock()
	changes := db.changes
	db.changes = Changes{}
	return changes
}

// Connect makes sure that there is a connection and that the copy is loaded.
func (db *DB) Connect(ctx context.Context) error {
	_, err := db.connect(ctx)
	return err
}

// Err returns nil while there is a connection and the server answers on it. It never blocks.
func (db *DB) Err() error { return db.liveness.err() }

// Close ends the connection.
func (db *DB) Close() {
	db.connecting.Lock()
	defer db.connecting.Unlock()
	if db.conn != nil {
		db.conn.close()
	}
}

func (db *DB) connect(ctx context.Context) (*rpcConn, error) {
	db.connecting.Lock()
	defer db.connecting.Unlock()
	if db.conn != nil && db.conn.alive() {
		return db.conn, nil
	}
	// One caller gets to hear of this, so that it is logged and counted. The next connects.
	if last := db.conn; last != nil && errors.Is(last.err, errBadMessage) {
		db.conn = nil
		return nil, fmt.Errorf("ovsdb-server at %s: %w", db.settings.Connection, last.err)
	}
	ctx, cancel := context.WithTimeout(ctx, db.settings.Timeout)
	defer cancel()
	socket, err := db.dial(ctx)
	if err != nil {
		return nil, fmt.Errorf("connect to ovsdb-server at %s: %w", db.settings.Connection, err)
	}
	conn := newRPCConn(socket, db.update)
	if err := db.monitor(ctx, conn); err != nil {
		conn.close()
		return nil, fmt.Errorf("load the database at %s: %w", db.settings.Connection, err)
	}
	db.conn = conn
	db.liveness.watch(conn, "echo")
	go func() {
		<-conn.done
		db.signal()
	}()
	return conn, nil
}

func (db *DB) dial(ctx context.Context) (net.Conn, error) {
	network, address, _ := strings.Cut(db.settings.Connection, ":")
	if network == "ssl" {
		return dialTLS(ctx, address, db.settings.TLS)
	}
	if network != "tcp" && network != "unix" {
		return nil, errors.New("ovsdb_connection must be tcp:HOST:PORT, ssl:HOST:PORT or unix:PATH")
	}
	var dialer net.Dialer
	socket, err := dialer.DialContext(ctx, network, address)
	if network != "tcp" || !errors.Is(err, syscall.ECONNREFUSED) {
		return socket, err
	}
	if db.readOnly {
		return dialer.DialContext(ctx, "unix", localSocket(db.settings))
	}
	if managerErr := db.openManager(ctx, address); managerErr != nil {
		return nil, fmt.Errorf("%w; asking the server to listen there failed too: %w", err, managerErr)
	}
	for backoff.Sleep(ctx, managerPoll) {
		if socket, err := dialer.DialContext(ctx, network, address); err == nil {
			return socket, nil
		}
	}
	return nil, err
}

// openManager asks the server, through its Unix socket, to listen on address. Nova plugs ports through it too.
func (db *DB) openManager(ctx context.Context, address string) error {
	colon := strings.LastIndexByte(address, ':')
	target := "ptcp:" + address[colon+1:] + ":" + address[:colon]
	socket, err := new(net.Dialer).DialContext(ctx, "unix", localSocket(db.settings))
	if err != nil {
		return err
	}
	conn := newRPCConn(socket, nil)
	defer conn.close()
	results, err := transact(ctx, conn, []operation{{Op: "select", Table: "Manager", Where: where("target", target)}})
	if err != nil || len(results[0].Rows) > 0 {
		return err
	}
	var txn Txn
	manager := txn.insert("Manager", row{"target": target, "inactivity_probe": inactivityProbe})
	txn.mutate(database, everyRow, mutation{"manager_options", "insert", manager})
	_, err = transact(ctx, conn, txn.operations)
	return err
}

func (db *DB) monitor(ctx context.Context, conn *rpcConn) error {
	var s schema
	err := conn.call(ctx, "get_schema", []any{database}, func(data json.RawMessage) error { return json.Unmarshal(data, &s) })
	if err != nil {
		return err
	}
	return conn.call(ctx, "monitor", []any{database, nil, s.monitorRequests()}, func(data json.RawMessage) error {
		db.mu.Lock()
		defer db.mu.Unlock()
		fresh := newReplica()
		if err := fresh.apply(data, new(Changes)); err != nil {
			return err
		}
		for id, row := range fresh.interfaces {
			db.changes.touch(row.Name)
			db.changes.attach(db.replica.interfaces[id], row)
		}
		for name := range db.replica.interfaceByName {
			db.changes.touch(name)
		}
		db.replica, db.changes.Config, db.changes.Reconnected = fresh, true, true
		db.signal()
		return nil
	})
}

func (db *DB) update(m *message) error {
	if m.Method != "update" {
		return nil
	}
	var params [2]json.RawMessage
	if err := json.Unmarshal(m.Params, &params); err != nil {
		return fmt.Errorf("decode an update: %w", err)
	}
	db.mu.Lock()
	defer db.mu.Unlock()
	err := db.replica.apply(params[1], &db.changes)
	close(db.advanced)
	db.advanced = make(chan struct{})
	if db.changes.Config || len(db.changes.Interfaces) > 0 {
		db.signal()
	}
	return err
}

func (db *DB) signal() {
	select {
	case db.changed <- struct{}{}:
	default:
	}
}

// Apply commits txn, all or nothing, and waits until ovs-vswitchd has acted on it. The copy then shows the outcome,
// new OpenFlow port numbers included. An empty txn only makes ovs-vswitchd reconfigure, by raising next_cfg.
func (db *DB) Apply(ctx context.Context, txn *Txn) error {
	if db.readOnly {
		return errors.New("this client of OVSDB must not write")
	}
	conn, err := db.connect(ctx)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, db.settings.Timeout)
	defer cancel()
	results, err := transact(ctx, conn, append([]operation{
		{Op: "mutate", Table: database, Where: everyRow, Mutations: []mutation{{"next_cfg", "+=", 1}}},
		{Op: "select", Table: database, Where: everyRow, Columns: []string{"next_cfg"}},
	}, txn.operations...))
	if errors.Is(err, context.DeadlineExceeded) {
		conn.close() // A server that does not answer does not send updates either.
	}
	if err != nil {
		return fmt.Errorf("write to OVSDB: %w", err)
	}
	if len(results[1].Rows) == 0 {
		return errors.New("OVSDB is empty; run ovs-vsctl --no-wait init")
	}
	for {
		db.mu.Lock()
		current, advanced := db.replica.system.CurCfg, db.advanced
		db.mu.Unlock()
		if current >= results[1].Rows[0].NextCfg {
			return nil
		}
		select {
		case <-advanced:
		case <-conn.done:
			return fmt.Errorf("wait for ovs-vswitchd: ovsdb-server: %w", conn.err)
		case <-ctx.Done():
			return fmt.Errorf("wait for ovs-vswitchd to take up a change; is it running? %w", ctx.Err())
		}
	}
}

// AddPort adds a port, after deleting any of the same name, and returns once its device exists.
func (db *DB) AddPort(ctx context.Context, spec vswitch.PortSpec) error {
	if err := db.DeletePort(ctx, spec.Name); err != nil {
		return err
	}
	var txn Txn
	txn.AddPort(spec)
	if err := db.Apply(ctx, &txn); err != nil {
		return fmt.Errorf("add port %s to %s: %w", spec.Name, spec.Bridge, err)
	}
	if iface, _ := db.Interface(spec.Name); iface.OFPort == 0 {
		return fmt.Errorf("add port %s to %s: %s", spec.Name, spec.Bridge, cmp.Or(iface.Error, "it got no OpenFlow port"))
	}
	return nil
}

// DeletePort removes the port that holds the named interface, if there is one.
func (db *DB) DeletePort(ctx context.Context, name string) error {
	if err := db.Connect(ctx); err != nil {
		return err
	}
	iface, ok := db.Interface(name)
	if !ok {
		return nil
	}
	var txn Txn
	txn.DeletePort(iface)
	if err := db.Apply(ctx, &txn); err != nil {
		return fmt.Errorf("delete port %s: %w", name, err)
	}
	return nil
}
