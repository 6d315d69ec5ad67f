package ovs

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"reflect"
	"strings"
	"testing"
	"time"

	"shunt/agent/model"
)

// firstRows has one row of each monitored table.
const firstRows = `{
"Open_vSwitch": {"s": {"new": {"cur_cfg": 1, "other_config": ["map", []], "datapath_types": ["set", ["netdev", "system"]]}}},
"Bridge": {"b": {"new": {"name": "br-int", "ports": ["uuid", "p"], "fail_mode": "secure", "controller": ["uuid", "c"]}}},
"Port": {"p": {"new": {"name": "tap0", "interfaces": ["uuid", "i"], "tag": 1, "trunks": ["set", []], "qos": ["uuid", "q"]}}},
"Interface": {"i": {"new": {"name": "tap0", "ofport": 3, "external_ids": ["map", [["iface-id", "web"]]]}}},
"QoS": {"q": {"new": {"type": "linux-htb", "queues": ["map", [[0, ["uuid", "u"]]]]}}},
"Queue": {"u": {"new": {"other_config": ["map", [["max-rate", "1000"]]]}}},
"Controller": {"c": {"new": {"target": "tcp:127.0.0.1:6633"}}}}`

func updateOf(rows string) string {
	return `{"id": null, "method": "update", "params": [null, ` + rows + `]}`
}

// badMessages would remove tap0, if their good parts counted.
var badMessages = []string{
	updateOf(`{"Interface": {"i": {}}, "Port": {"p": {"new": {"tag": 65536}}}}`),
	updateOf(`{"Interface": {"i": {}}, "Port": {"p": {"new": {"interfaces": ["named-uuid", "i"]}}}}`),
	updateOf(`{"Interface": {"i": {}, "j": {"new": {"options": ["map", [["key", 1]]]}}}}`),
	updateOf(`{"Interface": {"i": {}}, "QoS": {"q": {"new": {"queues": ["map", [[-1, ["uuid", "u"]]]]}}}}`),
	updateOf(`{"Interface": {"i": {}}]`),
	`{"method": "update", "params": {"Interface": {"i": {}}}}`,
	`["update"]`,
	strings.Repeat("[", 10_001),
}

func contents(db *DB) []any { return []any{db.System(), db.Bridges(), db.Interfaces()} }

func FuzzUpdates(f *testing.F) {
	for _, text := range badMessages[:len(badMessages)-1] {
		f.Add(text)
	}
	f.Add(updateOf(firstRows))
	f.Add(updateOf(`{"Interface": {"j": {"new": {"name": "tap0", "ofport": -1}}}}`) + updateOf(`{"Port": {"p": {}}, "QoS": {"q": {}}}`))
	f.Fuzz(func(t *testing.T, stream string) {
		db := NewDB(model.OVSSettings{})
		if err := db.replica.apply(json.RawMessage(firstRows), new(Changes)); err != nil {
			t.Fatal(err)
		}
		for reader := newMessageReader(strings.NewReader(stream), 1<<16); ; {
			m, err := reader.next()
			if err != nil {
				return
			}
			// Rows are replaced and never edited, so their addresses show a change.
			before := fmt.Sprint(*db.replica)
			err = db.update(&m)
			if changes := db.TakeChanges(); err != nil && (fmt.Sprint(*db.replica) != before || !reflect.DeepEqual(changes, Changes{})) {
				t.Fatalf("%v, but the copy has changed: %+v", err, changes)
			}
			contents(db)
			for name := range db.replica.interfaceByName {
				if iface, _ := db.Interface(name); iface.Name != name {
					t.Fatalf("%q leads to %+v", name, iface)
				}
			}
		}
	})
}

func TestEachMessageHasItsOwnLimit(t *testing.T) {
	const small = `{"method": "echo"}`
	reader := newMessageReader(strings.NewReader(strings.Repeat(small, 100)+`{"method": "`+strings.Repeat("x", 1000)+`"}`), 100)
	for range 100 {
		if _, err := reader.next(); err != nil {
			t.Fatal(err)
		}
	}
	if _, err := reader.next(); !errors.Is(err, errBadMessage) {
		t.Errorf("got %v", err)
	}
}

// connectScripted plays ovsdb-server until db has loaded firstRows, and returns the server's end.
func connectScripted(t *testing.T, listener net.Listener, db *DB) (net.Conn, *messageReader) {
	t.Helper()
	connected := make(chan error, 1)
	go func() {
		err := db.Connect(context.Background())
		if err != nil {
			listener.Close()
		}
		connected <- err
	}()
	server, err := listener.Accept()
	if err != nil {
		t.Fatal(<-connected)
	}
	t.Cleanup(func() { server.Close() })
	requests := newMessageReader(server, maxMessageSize)
	for _, result := range []string{"{}", firstRows} {
		m, err := requests.next()
		if err != nil {
			t.Fatal(err)
		}
		fmt.Fprintf(server, `{"id": %s, "error": null, "result": %s}`, m.ID, result)
	}
	if err := <-connected; err != nil {
		t.Fatal(err)
	}
	return server, requests
}

func TestBadMessageFromOVSDBIsReportedAndChangesNothing(t *testing.T) {
	// A socket's path is short, and a folder that is named after the test is not.
	t.Chdir(t.TempDir())
	const path = "db.sock"
	listener, err := net.Listen("unix", path)
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	db := NewDB(model.OVSSettings{Connection: "unix:" + path, Timeout: 5 * time.Minute})
	defer db.Close()
	for _, text := range badMessages {
		server, answers := connectScripted(t, listener, db)
		before := contents(db)

		fmt.Fprint(server, `{"id": null, "method": "news", "params": []}{"id": 7, "method": "question", "params": []}`)
		m, err := answers.next()
		for err == nil && m.Method == "echo" {
			m, err = answers.next()
		}
		if err != nil || string(m.ID) != "7" || m.refusal() == nil {
			t.Fatalf("an unknown call was answered with %+v, %v", m, err)
		}
		fmt.Fprint(server, text)
		server.Close()
		<-db.conn.done
		if !errors.Is(db.conn.err, errBadMessage) {
			t.Fatalf("%.100s: got %v", text, db.conn.err)
		}
		if err := db.Connect(t.Context()); !errors.Is(err, errBadMessage) {
			t.Fatalf("%.100s: %v was reported", text, err)
		}
		if _, kept := db.Interface("tap0"); !kept || !reflect.DeepEqual(contents(db), before) {
			t.Errorf("%.100s: the copy has become %+v", text, contents(db))
		}
	}
}
