package ovs

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"strconv"
	"strings"
	"sync"
	"time"
)

// writeTimeout ends a connection whose peer has stopped reading.
const writeTimeout = 30 * time.Second

// maxMessageSize is some twenty times the whole database of a node with 10,000 ports.
const maxMessageSize = 256 << 20

// errBadMessage ends a connection: a stream of JSON cannot be picked up again, and an update that is left out would
// leave the copy wrong.
var errBadMessage = errors.New("bad message")

// messageReader decodes a stream of messages, each of up to limit bytes.
type messageReader struct {
	stream  io.LimitedReader
	decoder *json.Decoder
	limit   int64
}

func newMessageReader(stream io.Reader, limit int64) *messageReader {
	r := &messageReader{stream: io.LimitedReader{R: stream}, limit: limit}
	r.decoder = json.NewDecoder(&r.stream)
	return r
}

func (r *messageReader) next() (m message, err error) {
	r.stream.N = r.limit
	switch err = r.decoder.Decode(&m); {
	case err != nil && r.stream.N == 0:
		err = fmt.Errorf("%w: over %d bytes", errBadMessage, r.limit)
	case errors.As(err, new(*json.SyntaxError)), errors.As(err, new(*json.UnmarshalTypeError)):
		err = fmt.Errorf("%w: %w", errBadMessage, err)
	}
	return m, err
}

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

func isNull(value json.RawMessage) bool { return len(value) == 0 || string(value) == "null" }

func (m *message) refusal() error {
	if isNull(m.Error) {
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
	reader := newMessageReader(c.socket, maxMessageSize)
	for {
		m, err := reader.next()
		switch {
		case err != nil:
		case m.Method == "echo":
			err = c.write(map[string]any{"id": m.ID, "result": m.Params, "error": nil})
		case m.Method == "":
			if handle := c.take(string(m.ID)); handle != nil {
				handle(&m)
			}
		case !isNull(m.ID):
			err = c.write(map[string]any{"id": m.ID, "result": nil, "error": "unknown method"})
		case notify != nil:
			if err = notify(&m); err != nil {
				err = fmt.Errorf("%w: %w", errBadMessage, err)
			}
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
			err = context.Cause(ctx)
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
