package metadata

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"shunt/agent/admin"
	"shunt/agent/model"
)

// directory is a source that names each guest after its proxy and its address.
type directory struct {
	// before may hold up or fail a look-up.
	before func(context.Context, model.Guest) error
}

func (directory) Run(ctx context.Context) error { <-ctx.Done(); return nil }

func (directory) Status() model.SourceStatus { return model.SourceStatus{Connected: true} }

func (d directory) Instance(ctx context.Context, guest model.Guest) (model.Instance, error) {
	if d.before != nil {
		if err := d.before(ctx, guest); err != nil {
			return model.Instance{}, err
		}
	}
	if guest.Proxy.Network == "empty" {
		return model.Instance{}, nil
	}
	return model.Instance{ID: fmt.Sprint(guest.Proxy.Network, "/", guest.Proxy.Router, "/", guest.Address), Project: "project"}, nil
}

func echo(w http.ResponseWriter, r *http.Request) {
	body, _ := io.ReadAll(r.Body)
	fmt.Fprintf(w, "%s %s %s %s\n", r.Header.Get("X-Instance-ID"), r.Method, r.RequestURI, body)
	_ = r.Header.Write(w)
}

func settingsFor(nova *httptest.Server) model.NovaSettings {
	scheme, _, _ := strings.Cut(nova.URL, ":")
	address := netip.MustParseAddrPort(nova.Listener.Addr().String())
	return model.NovaSettings{Scheme: scheme, Host: address.Addr().String(), Port: address.Port(), Secret: []byte("secret")}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func await(t *testing.T, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); !done(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatal("still waiting until " + what)
		}
	}
}

// run starts an agent in the place of another's socket.
func run(t *testing.T, source Source, nova model.NovaSettings) *Agent {
	t.Helper()
	folder, err := os.MkdirTemp("", "") // A socket's path must be short.
	must(t, err)
	settings := model.MetadataAgentSettings{Socket: filepath.Join(folder, "socket"), SocketMode: 0o664, Nova: nova}
	must(t, os.WriteFile(settings.Socket, nil, 0o600))
	a, err := New(Config{Settings: settings, Log: slog.New(slog.DiscardHandler)}, source)
	must(t, err)
	ended := make(chan error)
	go func() { ended <- a.Run(t.Context()) }()
	t.Cleanup(func() { must(t, errors.Join(<-ended, os.RemoveAll(folder))) })
	await(t, "the agent listens", func() bool { return a.Status().Sync.InSync })
	return a
}

func runWith(t *testing.T, source Source, nova http.HandlerFunc) *Agent {
	server := httptest.NewServer(nova)
	t.Cleanup(server.Close)
	return run(t, source, settingsFor(server))
}

// send returns all that the agent answers, or the error.
func (a *Agent) send(request string) string {
	conn, err := net.Dial("unix", a.config.Settings.Socket)
	if err != nil {
		return err.Error()
	}
	defer conn.Close()
	_ = conn.SetDeadline(time.Now().Add(time.Minute))
	_, _ = io.WriteString(conn, strings.ReplaceAll(request, "\n", "\r\n")) // The agent may refuse before it has read all.
	answer, _ := io.ReadAll(conn)
	return string(answer)
}

const (
	get = "GET / HTTP/1.1\nHost: a\n"
	// fromProxy is what the proxy puts after a guest's headers.
	fromProxy = "X-Neutron-Network-ID: net\nX-Forwarded-For: 10.0.0.5\n\n"
)

func expectAnswer(t *testing.T, answer string, status int, parts ...string) {
	t.Helper()
	for _, part := range append(parts, fmt.Sprint("HTTP/1.1 ", status)) {
		if !strings.Contains(answer, part) {
			t.Errorf("%q is not in %.2000q", part, answer)
		}
	}
}

func TestNovaGetsTheSignedInstanceAndNoHeaderOfTheGuests(t *testing.T) {
	a := runWith(t, directory{}, echo)
	answer := a.send("POST http://elsewhere.invalid/a%2Fb?c=d HTTP/1.1\nHost: elsewhere.invalid\nContent-Length: 4\nX-Instance-ID: forged\nX_Instance_ID: forged\n" +
		"X-Instance-ID-Signature: forged\nX-Tenant-ID: forged\nX-Metadata-Provider: forged\nX-Forwarded-For: forged\nConnection: X-Instance-ID\n" + fromProxy + "body")
	// printf %s net//10.0.0.5 | openssl dgst -sha256 -hmac secret
	expectAnswer(t, answer, 200, "net//10.0.0.5 POST /a%2Fb?c=d body\n", "X-Forwarded-For: 10.0.0.5\r", "X-Tenant-Id: project\r",
		"X-Instance-Id-Signature: 89049f7bbc5451806bfd24f615097208444b1ffebbf256881a20a110f6b3f996\r")
	if strings.Contains(answer, "forged") {
		t.Errorf("a guest's header has passed:\n%s", answer)
	}
	if info, err := os.Stat(a.config.Settings.Socket); err != nil || info.Mode().Perm() != 0o664 {
		t.Errorf("the socket is %v (%v)", info, err)
	}
}

func TestWhoIsAsking(t *testing.T) {
	a := runWith(t, directory{}, echo)
	for _, c := range []struct {
		request string
		status  int
		guest   string
	}{
		{get + "X-Neutron-Router-ID: r\nX-Forwarded-For: ::ffff:10.0.0.5\n\n", 200, "/r/10.0.0.5 "},
		{get + "X-Forwarded-For: 10.0.0.6, 10.0.0.7,\n" + fromProxy, 200, "net//10.0.0.5 "},
		{get + "X_Neutron_Router_ID: r\n" + fromProxy, 200, "net//10.0.0.5 "},
		{get + "X-Neutron-Router-ID: r\n" + fromProxy, 400, ""},
		{get + "X-Neutron-Network-ID: other\n" + fromProxy, 400, ""},
		{get + "X-Neutron-Network-ID:\n" + fromProxy, 400, ""},
		{get + "X-Forwarded-For: 10.0.0.5\n\n", 400, ""},
		{get + "X-Neutron-Network-ID: net\n\n", 400, ""},
		{get + "X-Neutron-Network-ID: net\nX-Forwarded-For: fe80::5%x\n\n", 400, ""},
		{get + "X-Neutron-Network-ID: empty\nX-Forwarded-For: 10.0.0.5\n\n", 404, ""},
		{"CONNECT elsewhere.invalid:22 HTTP/1.1\nHost: a\n" + fromProxy, 400, ""},
		{get + "A: " + strings.Repeat("a", 2*maxHeaders) + "\n" + fromProxy, 431, ""},
		{fmt.Sprintf("POST / HTTP/1.1\nHost: a\nContent-Length: %d\n%s%s", maxBody+1, fromProxy, strings.Repeat("a", maxBody+1)), 413, ""},
	} {
		expectAnswer(t, a.send(c.request), c.status, c.guest)
	}
	if got := a.Status().Requests; got[admin.RequestAnswered] != 3 || got[admin.RequestUnknown] != 1 || got[admin.RequestMalformed] != 8 {
		t.Errorf("the counts are %v", got)
	}
}

func TestASecondRequestOnAConnectionIsNotServed(t *testing.T) {
	answer := runWith(t, directory{}, echo).send(get + fromProxy + get + "X-Neutron-Network-ID: other\nX-Forwarded-For: 10.0.0.6\n\n")
	if expectAnswer(t, answer, 200, "net//10.0.0.5 "); strings.Contains(answer, "other") {
		t.Errorf("the second was served:\n%s", answer)
	}
}

var emptyLine = regexp.MustCompile(`(^|\n)\r?(\n|$)`)

func FuzzGuestHeaders(f *testing.F) {
	for _, seed := range []string{"A: b", "X-Forwarded-For: 10.0.0.6", "x-neutron-router-id: r", "X-Forwarded-For: 10.0.0.6,\r\n ,", "X-Neutron-Network-ID:"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, lines string) {
		// The proxy takes an empty line for the end of the headers, and puts its own before that.
		if emptyLine.MatchString(lines) {
			return
		}
		request, err := http.ReadRequest(bufio.NewReader(strings.NewReader(get + lines + "\n" + fromProxy)))
		if err != nil {
			return
		}
		want := model.Guest{Proxy: model.MetadataProxy{Network: "net"}, Address: netip.MustParseAddr("10.0.0.5")}
		if got, err := guestOf(request.Header); err == nil && got != want {
			t.Errorf("%q makes the guest %v", lines, got)
		}
	})
}

func TestFailuresTellTheGuestNothing(t *testing.T) {
	for status, want := range map[int]int{302: 502, 403: 403, 404: 404, 409: 409, 500: 500} {
		a := runWith(t, directory{}, func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Location", "http://internal.invalid")
			w.WriteHeader(status)
		})
		answer := a.send(get + fromProxy)
		expectAnswer(t, answer, want)
		if failed := status != 404 && status != 409; strings.Contains(answer, "internal.invalid") || failed != (len(a.Status().Warnings) == 1) {
			t.Errorf("after %d, the warnings are %q and the answer is %q", status, a.Status().Warnings, answer)
		}
	}
	down := directory{func(context.Context, model.Guest) error { return errors.New("internal.invalid is down") }}
	hangUp := func(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) }
	for outcome, a := range map[admin.RequestOutcome]*Agent{admin.RequestServerFailed: runWith(t, down, echo), admin.RequestNovaFailed: runWith(t, directory{}, hangUp)} {
		expectAnswer(t, a.send(get+fromProxy), 503, "\r\n\r\nService Unavailable\n")
		await(t, "the failure is counted", func() bool { return a.Status().Requests[outcome] == 1 })
	}
}

func TestAnAnswerThatIsCutShortDoesNotLookWhole(t *testing.T) {
	a := runWith(t, directory{}, func(w http.ResponseWriter, _ *http.Request) {
		fmt.Fprint(w, strings.Repeat("a", 1<<16))
		panic(http.ErrAbortHandler)
	})
	answer, err := http.ReadResponse(bufio.NewReader(strings.NewReader(a.send(get+fromProxy))), nil)
	must(t, err)
	defer answer.Body.Close()
	if _, err := io.ReadAll(answer.Body); !errors.Is(err, io.ErrUnexpectedEOF) {
		t.Errorf("reading it ends with %v", err)
	}
}

// The flood's requests hang in the server or in Nova for as long as the test lasts.
func TestOneGuestsFloodDelaysNoOther(t *testing.T) {
	const excess = 10
	for _, place := range []string{"the server", "Nova"} {
		t.Run(place, func(t *testing.T) {
			release := make(chan struct{})
			hold := func(where, guest string) {
				if where == place && guest == "10.0.0.5" {
					<-release
				}
			}
			source := directory{func(_ context.Context, guest model.Guest) error {
				hold("the server", guest.Address.String())
				return nil
			}}
			a := runWith(t, source, func(w http.ResponseWriter, r *http.Request) {
				hold("Nova", r.Header.Get("X-Forwarded-For"))
				echo(w, r)
			})
			var flood sync.WaitGroup
			defer flood.Wait()
			defer close(release)
			for range maxActive + maxWaiting + excess {
				flood.Go(func() { a.send(get + fromProxy) })
			}
			await(t, "the excess is refused", func() bool { return a.Status().Requests[admin.RequestThrottled] == excess })
			expectAnswer(t, a.send(get+fromProxy), 429)
			expectAnswer(t, a.send(get+"X-Neutron-Network-ID: net\nX-Forwarded-For: 10.0.0.6\n\n"), 200)
		})
	}
}

func TestAFloodFromManyAddressesDelaysNoOtherNetwork(t *testing.T) {
	held, release := make(chan struct{}, 100), make(chan struct{})
	a := runWith(t, directory{func(_ context.Context, guest model.Guest) error {
		if guest.Proxy.Network == "flooded" {
			held <- struct{}{}
			<-release
		}
		return nil
	}}, echo)
	var flood sync.WaitGroup
	defer flood.Wait()
	defer close(release)
	for i := range cap(held) {
		flood.Go(func() { a.send(fmt.Sprintf("%sX-Neutron-Network-ID: flooded\nX-Forwarded-For: 10.0.0.%d\n\n", get, i)) })
	}
	await(t, "the whole flood has come", func() bool {
		a.proxies.mu.Lock()
		defer a.proxies.mu.Unlock()
		line := a.proxies.lines[model.MetadataProxy{Network: "flooded"}]
		return line != nil && line.members == cap(held) && len(held) >= maxLookUps
	})
	expectAnswer(t, a.send(get+fromProxy), 200)
	if len(held) != maxLookUps {
		t.Errorf("the server was asked %d times at once", len(held))
	}
}

func TestTimeIsLimited(t *testing.T) {
	silent := func(ctx context.Context) error { <-ctx.Done(); return ctx.Err() }
	for limit, source := range map[time.Duration]directory{
		lookUpTimeout: {func(ctx context.Context, _ model.Guest) error { return silent(ctx) }},
		novaTimeout:   {},
	} {
		synctest.Test(t, func(t *testing.T) {
			a, err := New(Config{Settings: model.MetadataAgentSettings{Nova: model.NovaSettings{Scheme: "http"}}, Log: slog.New(slog.DiscardHandler)}, source)
			must(t, err)
			a.nova.transport.Proxy = nil
			a.nova.transport.DialContext = func(context.Context, string, string) (net.Conn, error) {
				conn, nova := net.Pipe()
				go func() { _, _ = io.Copy(io.Discard, nova) }()
				return conn, nil
			}
			request, err := http.ReadRequest(bufio.NewReader(strings.NewReader(get + fromProxy)))
			must(t, err)
			answer, start := httptest.NewRecorder(), time.Now()
			a.ServeHTTP(answer, request)
			if took := time.Since(start); answer.Code != http.StatusServiceUnavailable || took != limit || len(a.guests.lines)+len(a.proxies.lines) > 0 {
				t.Errorf("the answer is %d after %v, and %d guests have a turn", answer.Code, took, len(a.guests.lines))
			}
		})
	}
}
