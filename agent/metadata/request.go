package metadata

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/netip"
	"strings"
	"time"

	"shunt/agent/admin"
	"shunt/agent/model"
)

const (
	maxHeaders = 16 << 10
	// maxBody is far more than the one thing that a guest may post, its encrypted password.
	maxBody = 64 << 10

	// readTimeout is for the whole request, and lookUpTimeout for its turn and for finding its instance.
	readTimeout   = 10 * time.Second
	lookUpTimeout = 30 * time.Second
	// novaTimeout is the stock agent's. Dynamic vendor data can be slow.
	novaTimeout = 60 * time.Second

	// A guest has maxActive requests served at a time, and maxWaiting more are kept until then.
	maxActive, maxWaiting = 4, 60
	// The same goes for the look-ups of a proxy, behind which one guest may have many addresses. haproxy itself takes
	// no more connections than may wait.
	maxLookUps, maxWaitingLookUps = 8, 1024
)

// A refusal is the agent's own answer to a request.
type refusal struct {
	outcome admin.RequestOutcome
	status  int
	// cause is for the operator. The guest gets only the status.
	cause error
}

func (a *Agent) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	start := time.Now()
	defer func() { a.metrics.Served(time.Since(start)) }()
	guest, err := guestOf(r.Header)
	refused := &refusal{admin.RequestMalformed, http.StatusBadRequest, err}
	if err == nil {
		refused = a.serve(w, r, guest)
	}
	if refused == nil {
		return
	}
	http.Error(w, http.StatusText(refused.status), refused.status)
	// A guest that has hung up is no fault of Nova's or of the server's.
	if !errors.Is(refused.cause, context.Canceled) {
		a.record(guest, refused.outcome, refused.cause)
	}
}

// guestOf takes only what the proxy has written. That sets one of the two IDs and deletes the other, whatever the
// guest has sent, and adds the guest's address after any that the guest has claimed.
func guestOf(header http.Header) (guest model.Guest, err error) {
	networks, routers := header.Values("X-Neutron-Network-Id"), header.Values("X-Neutron-Router-Id")
	switch id := strings.Join(append(networks, routers...), ""); {
	case len(networks)+len(routers) != 1 || id == "":
		return model.Guest{}, errors.New("the proxy must name exactly one network or router")
	case len(networks) == 1:
		guest.Proxy.Network = model.NetworkID(id)
	default:
		guest.Proxy.Router = model.RouterID(id)
	}
	forwarded := strings.Join(header.Values("X-Forwarded-For"), ",")
	last := strings.TrimSpace(forwarded[strings.LastIndexByte(forwarded, ',')+1:])
	address, err := netip.ParseAddr(last)
	if err != nil || address.Zone() != "" {
		return model.Guest{}, fmt.Errorf("X-Forwarded-For ends in %.64q, which is no address", last)
	}
	guest.Address = address.Unmap()
	return guest, nil
}

// serve returns nil if it has passed on Nova's answer.
func (a *Agent) serve(w http.ResponseWriter, r *http.Request, guest model.Guest) *refusal {
	if r.Method == http.MethodConnect || !strings.HasPrefix(r.URL.Path, "/") {
		return &refusal{admin.RequestMalformed, http.StatusBadRequest, errors.New("the request names no path")}
	}
	ctx, cancel := context.WithTimeout(r.Context(), lookUpTimeout)
	defer cancel()
	done, err := a.guests.take(ctx, guest)
	if err != nil {
		return &refusal{admin.RequestThrottled, http.StatusTooManyRequests, err}
	}
	defer done()
	body, err := io.ReadAll(http.MaxBytesReader(w, r.Body, maxBody))
	if errors.As(err, new(*http.MaxBytesError)) {
		return &refusal{admin.RequestMalformed, http.StatusRequestEntityTooLarge, fmt.Errorf("the body is over %d bytes", maxBody)}
	} else if err != nil {
		return &refusal{admin.RequestMalformed, http.StatusBadRequest, fmt.Errorf("read the body: %w", err)}
	}
	instance, refused := a.lookUp(ctx, guest)
	if refused != nil {
		return refused
	}
	return a.forward(w, r, body, guest, instance)
}

func (a *Agent) lookUp(ctx context.Context, guest model.Guest) (model.Instance, *refusal) {
	done, err := a.proxies.take(ctx, guest.Proxy)
	if err != nil {
		return model.Instance{}, &refusal{admin.RequestThrottled, http.StatusTooManyRequests, err}
	}
	defer done()
	switch instance, err := a.source.Instance(ctx, guest); {
	case err != nil:
		// A guest tries again after this, whereas it may take "not found" to mean that it has no metadata.
		return instance, &refusal{admin.RequestServerFailed, http.StatusServiceUnavailable, err}
	case instance.ID == "":
		return instance, &refusal{admin.RequestUnknown, http.StatusNotFound, errors.New("not exactly one instance has the address")}
	default:
		return instance, nil
	}
}

func (a *Agent) forward(w http.ResponseWriter, r *http.Request, body []byte, guest model.Guest, instance model.Instance) *refusal {
	ctx, cancel := context.WithTimeout(r.Context(), novaTimeout)
	defer cancel()
	answer, err := a.nova.ask(ctx, r.Method, r.URL, body, guest.Address, instance)
	if err != nil {
		return &refusal{admin.RequestNovaFailed, http.StatusServiceUnavailable, err}
	}
	defer answer.Body.Close()
	switch status := answer.StatusCode; {
	case status < http.StatusOK, status >= http.StatusMultipleChoices && status < http.StatusBadRequest:
		// A redirection would name a host that the guest cannot reach, and should not know of.
		return &refusal{admin.RequestNovaFailed, http.StatusBadGateway, fmt.Errorf("the answer has status %d", status)}
	case status == http.StatusForbidden:
		a.record(guest, admin.RequestNovaFailed, errors.New("the answer has status 403; check that metadata_proxy_shared_secret equals Nova's"))
	case status >= http.StatusInternalServerError:
		a.record(guest, admin.RequestNovaFailed, fmt.Errorf("the answer has status %d", status))
	default:
		a.record(guest, admin.RequestAnswered, nil)
	}
	for _, name := range []string{"Content-Type", "Content-Length", "Content-Encoding"} {
		w.Header()[name] = answer.Header[name]
	}
	w.WriteHeader(answer.StatusCode)
	if _, err := io.Copy(w, answer.Body); err != nil {
		panic(http.ErrAbortHandler) // Or the guest would take a part of its user data for the whole.
	}
	return nil
}
