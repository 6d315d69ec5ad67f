package admin

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"time"
)

// Agent names one of the agents.
type Agent string

// The agents.
const (
	L2       Agent = "l2-agent"
	L3       Agent = "l3-agent"
	DHCP     Agent = "dhcp-agent"
	Metadata Agent = "metadata-agent"
	Metering Agent = "metering-agent"
)

// Agents has them all.
var Agents = []Agent{L2, L3, DHCP, Metadata, Metering}

// Short returns the name without "-agent", as metrics and options have it.
func (a Agent) Short() string { return strings.TrimSuffix(string(a), "-agent") }

// ErrNotRunning is returned by Query when nothing listens on the agent's socket.
var ErrNotRunning = errors.New("not running")

const requestTimeout = 10 * time.Second

func (a Agent) socket(runDir string) string { return filepath.Join(runDir, string(a)+".sock") }

// Socket is an agent's listening status socket. Holding it also keeps a second such agent from starting.
type Socket struct {
	listener net.Listener
	lock     *os.File
	mux      *http.ServeMux
}

// Listen claims the agent's socket in runDir, replacing one that a dead agent left. Only its owner may connect.
func Listen(runDir string, agent Agent) (*Socket, error) {
	if err := os.MkdirAll(runDir, 0o700); err != nil {
		return nil, fmt.Errorf("create the folder for the status socket: %w", err)
	}
	lock, err := os.OpenFile(filepath.Join(runDir, string(agent)+".lock"), os.O_CREATE|os.O_RDWR, 0o600)
	if err != nil {
		return nil, fmt.Errorf("open the agent's lock: %w", err)
	}
	if err := syscall.Flock(int(lock.Fd()), syscall.LOCK_EX|syscall.LOCK_NB); err != nil {
		return nil, errors.Join(fmt.Errorf("another %s holds %s; stop it first: %w", agent, lock.Name(), err), lock.Close())
	}
	listener, err := listenPrivately(agent.socket(runDir))
	if err != nil {
		return nil, errors.Join(fmt.Errorf("open the status socket: %w", err), lock.Close())
	}
	return &Socket{listener, lock, http.NewServeMux()}, nil
}

func listenPrivately(path string) (net.Listener, error) {
	if err := os.Remove(path); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	// Linux gives the file the mode that the socket has when it is bound, so it is never open to others.
	config := net.ListenConfig{Control: func(_, _ string, conn syscall.RawConn) error {
		var chmodErr error
		err := conn.Control(func(fd uintptr) { chmodErr = syscall.Fchmod(int(fd), 0o600) })
		return errors.Join(err, chmodErr)
	}}
	return config.Listen(context.Background(), "unix", path)
}

// Topic names something that an agent can be asked for.
type Topic string

// The topics. Only the L2 agent offers a Wiring.
const (
	topicStatus Topic = "status"
	TopicWiring Topic = "wiring"
)

// Offer has Serve answer requests for a topic with what answer returns.
func Offer[T any](socket *Socket, topic Topic, answer func(context.Context) (T, error)) {
	socket.mux.HandleFunc("GET /"+string(topic), func(w http.ResponseWriter, r *http.Request) {
		value, err := answer(r.Context())
		if err != nil {
			http.Error(w, err.Error(), http.StatusServiceUnavailable)
			return
		}
		w.Header().Set("Content-Type", "application/json")
		_ = json.NewEncoder(w).Encode(value) // Fails only if the client has gone.
	})
}

// Serve answers GET /status with what status returns, until ctx ends. It then closes the socket.
func Serve[S any](ctx context.Context, socket *Socket, status func() S) error {
	defer socket.lock.Close()
	Offer(socket, topicStatus, func(context.Context) (S, error) { return status(), nil })
	Offer(socket, TopicProfiles, takeProfiles)
	server := &http.Server{Handler: socket.mux, ReadHeaderTimeout: requestTimeout}
	defer context.AfterFunc(ctx, func() { _ = server.Close() })()
	if err := server.Serve(socket.listener); !errors.Is(err, http.ErrServerClosed) {
		return fmt.Errorf("serve the status socket: %w", err)
	}
	return nil
}

// Query asks a running agent for its status, which is of type S.
func Query[S any](ctx context.Context, runDir string, agent Agent) (S, error) {
	return Ask[S](ctx, runDir, agent, topicStatus)
}

// Ask asks a running agent for a topic, which is of type T.
func Ask[T any](ctx context.Context, runDir string, agent Agent, topic Topic) (T, error) {
	var answer T
	body, err := request(ctx, runDir, agent, topic, nil, requestTimeout)
	if err != nil {
		return answer, err
	}
	defer body.Close()
	if err := json.NewDecoder(body).Decode(&answer); err != nil {
		return answer, fmt.Errorf("read the %s of %s: %w", topic, agent, err)
	}
	return answer, nil
}

// request returns the body of an agent's answer. A timeout of zero is none.
func request(ctx context.Context, runDir string, agent Agent, topic Topic, query []byte, timeout time.Duration) (io.ReadCloser, error) {
	path := agent.socket(runDir)
	client := http.Client{Timeout: timeout, Transport: &http.Transport{
		DisableKeepAlives: true,
		DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, "unix", path)
		},
	}}
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://shunt/"+string(topic), bytes.NewReader(query))
	if err != nil {
		return nil, err
	}
	response, err := client.Do(request)
	switch {
	case errors.Is(err, fs.ErrNotExist), errors.Is(err, syscall.ECONNREFUSED):
		return nil, fmt.Errorf("%s is %w: nothing listens on %s", agent, ErrNotRunning, path)
	case errors.Is(err, fs.ErrPermission):
		return nil, fmt.Errorf("no permission to open %s; run as root", path)
	case err != nil:
		return nil, fmt.Errorf("ask %s for its %s: %w", agent, topic, err)
	}
	if response.StatusCode != http.StatusOK {
		defer response.Body.Close()
		reason, _ := io.ReadAll(response.Body) // It only adorns the error.
		return nil, fmt.Errorf("ask %s for its %s: %s", agent, topic, bytes.TrimSpace(reason))
	}
	return response.Body, nil
}
