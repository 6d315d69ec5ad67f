package ovs

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"strconv"
	"strings"
	"sync"
	"time"
)

// writeTimeout ends a connection whose peer has stopped reading.
const writeTimeout = 30 * time.Second

// message is a JSON-RPC 1.0 request, notification or reply. OVSDB and the daemons' control sockets both use it.
type message struct {
	Method string          `json:"method"`
	Params json.RawMessage `json:"params"`
	Result json.RawMessage `json:"result"`
	Error  json.RawMessage `json:"error"`
	ID     json.RawMessage `json:"id"`
}

// refusal is an error that the peer sent, as opposed to a failure to reach it.
type refusal string

func (r refusal) Error() string { return string(r) }

func (r refusal) Is(target error) bool { return target == ErrRefused }

func (m *message) refusal() error {
	if len(m.Error) == 0 || string(m.Error) == "null" {
		return nil
	}
	var text string
	if json.Unmarshal(m.Error, &text) != nil {
		text = string(m.Error)
	}
	return refusal(strings.TrimSpace(text))
}

// rpcConn is one JSON-RPC connection. It is safe for concurrent use.
type rpcConn struct {
	socket net.Conn
	// done is closed when the connection has ended and no handler will run again; err then says why.
	done chan struct{}
	err  error

	writing sync.Mutex

	mu      sync.Mutex
	lastID  uint64
	pending map[string]func(*message)
}

// newRPCConn starts reading from socket. Notifications go to notify, whose error ends the connection.
func newRPCConn(socket net.Conn, notify func(*message) error) *rpcConn {
	c := &rpcConn{socket: socket, done: make(chan struct{}), pending: map[string]func(*message){}}
	go func() {
		c.err = fmt.Errorf("connection lost: %w", c.read(notify))
		_ = socket.Close()
		close(c.done)
	}()
	return c
}

func (c *rpcConn) read(notify func(*message) error) error {
	decoder := json.NewDecoder(c.socket)
	for {
		var m message
		err := decoder.Decode(&m)
		switch {
		case err != nil:
		case m.Method == "echo":
			err = c.write(map[string]any{"id": m.ID, "result": m.Params, "error": nil})
		case m.Method == "":
			if handle := c.take(string(m.ID)); handle != nil {
				handle(&m)
			}
		case notify != nil:
			err = notify(&m)
		}
		if err != nil {
			return err
		}
	}
}

func (c *rpcConn) take(id string) func(*message) {
	c.mu.Lock()
	defer c.mu.Unlock()
	handle := c.pending[id]
	delete(c.pending, id)
	return handle
}

func (c *rpcConn) write(m map[string]any) error {
	c.writing.Lock()
	defer c.writing.Unlock()
	if err := c.socket.SetWriteDeadline(time.Now().Add(writeTimeout)); err != nil {
		return err
	}
	if err := json.NewEncoder(c.socket).Encode(m); err != nil {
		return errors.Join(err, c.socket.Close()) // Half a message may have been written.
	}
	return nil
}

// call sends a request and waits for its reply. decode runs before any later notification is handled.
func (c *rpcConn) call(ctx context.Context, method string, params []any, decode func(json.RawMessage) error) error {
	replied := make(chan error, 1)
	c.mu.Lock()
	c.lastID++
	id := strconv.FormatUint(c.lastID, 10)
	c.pending[id] = func(m *message) {
		err := m.refusal()
		if err == nil {
			err = decode(m.Result)
		}
		replied <- err
	}
	c.mu.Unlock()

	err := c.write(map[string]any{"id": json.RawMessage(id), "method": method, "params": params})
	if err == nil {
		select {
		case err := <-replied:
			return err
		case <-c.done:
			err = c.err
		case <-ctx.Done():
			err = ctx.Err()
		}
	}
	if c.take(id) == nil {
		return <-replied // The reply came after all, and decode must not outlive this call.
	}
	return err
}

func (c *rpcConn) alive() bool {
	select {
	case <-c.done:
		return false
	default:
		return true
	}
}

func (c *rpcConn) close() {
	_ = c.socket.Close()
	<-c.done
}
