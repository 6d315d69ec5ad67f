package oslo

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"sync"

	amqp "github.com/rabbitmq/amqp091-go"

	"shunt/agent/set"
)

// Endpoint serves the methods of one topic, on the queues TOPIC and TOPIC.SERVER and on the topic's fanout.
type Endpoint struct {
	// Without Server the endpoint listens on the fanout alone.
	Topic, Server string
	// Version is the newest version of the topic's interface that Methods implement.
	Version string
	Methods map[string]Method
}

// Method handles a request; a caller is answered with null or with the error. Requests from one queue are handled
// in order, one at a time. ctx ends with the connection.
type Method func(ctx context.Context, args json.RawMessage) error

// Handle makes a Method of a function that takes its arguments decoded.
func Handle[Args any](f func(context.Context, Args) error) Method {
	return func(ctx context.Context, raw json.RawMessage) error {
		var args Args
		if len(raw) > 0 {
			if err := json.Unmarshal(raw, &args); err != nil {
				return fmt.Errorf("decode arguments: %w", err)
			}
		}
		return f(ctx, args)
	}
}

const dispatcherModule = "oslo_messaging.rpc.dispatcher"

// dispatch words its refusals as oslo.messaging does. Health probes call a method that does not exist, and take
// exactly that answer for a sign of life.
func (e Endpoint) dispatch(ctx context.Context, r *request) error {
	version := cmp.Or(r.Version, "1.0")
	if r.Namespace != "" || !compatible(e.Version, version) {
		return &RemoteError{"UnsupportedVersion", dispatcherModule,
			fmt.Sprintf("Endpoint does not support RPC version %s. Attempted method: %s", version, r.Method)}
	}
	method, ok := e.Methods[r.Method]
	if !ok {
		return &RemoteError{"NoSuchMethod", dispatcherModule, "Endpoint does not support RPC method " + r.Method}
	}
	return method(context.WithValue(ctx, requestIDKey{}, r.RequestID), r.Args)
}

type requestIDKey struct{}

// maxRequestID leaves room to spare: oslo.context's ids have 40 characters.
const maxRequestID = 128

// RequestID returns the id in the context of the request that a Method is handling, or "".
func RequestID(ctx context.Context) string {
	id, _ := ctx.Value(requestIDKey{}).(string)
	return id[:min(len(id), maxRequestID)]
}

// compatible reports whether an interface of version have offers all that version want does.
func compatible(have, want string) bool {
	var haveMajor, haveMinor, wantMajor, wantMinor int
	_, errHave := fmt.Sscanf(have, "%d.%d", &haveMajor, &haveMinor)
	_, errWant := fmt.Sscanf(want, "%d.%d", &wantMajor, &wantMinor)
	return errHave == nil && errWant == nil && haveMajor == wantMajor && haveMinor >= wantMinor
}

// probePrefix begins the methods that OpenStack-Helm's health probes call. Their refusal is no sign of a fault.
const probePrefix = "pod_health_"

func (s *session) serve(e Endpoint, body []byte) error {
	answer, queue, err := e.handle(s.ctx, body, s.config.MaxMessageSize, &s.seen)
	if answer != nil {
		if err := s.publish(s.ctx, "", queue, amqp.Publishing{}, answer); err != nil && s.ctx.Err() == nil {
			s.log.Warn("cannot answer a call", "queue", queue, "error", err)
		}
	}
	return err
}

// handle runs a request. A call gets an answer, also a malformed one that still says where to send it.
func (e Endpoint) handle(ctx context.Context, body []byte, limit int, seen *recentIDs) (answer *reply, queue string, err error) {
	var r request
	err = unseal(body, limit, &r)
	if max(len(r.ReplyQueue), len(r.MessageID), len(r.UniqueID)) > maxName {
		return nil, "", fmt.Errorf("%w: an id or the reply queue's name is over %d bytes", ErrTooLarge, maxName)
	}
	if err = cmp.Or(err, checkShape(r.Args)); err == nil {
		if r.UniqueID != "" && !seen.add(r.UniqueID) {
			return nil, "", nil
		}
		err = e.dispatch(ctx, &r)
	}
	if r.MessageID != "" && r.ReplyQueue != "" {
		answer = &reply{Ending: true, MessageID: r.MessageID, UniqueID: newID(), Failure: failureOf(err)}
	}
	if err == nil || answer != nil && strings.HasPrefix(r.Method, probePrefix) {
		return answer, r.ReplyQueue, nil
	}
	if r.Method != "" {
		err = fmt.Errorf("%.64q of request %.64q: %w", r.Method, r.RequestID, err)
	}
	return answer, r.ReplyQueue, err
}

func failureOf(err error) *string {
	if err == nil {
		return nil
	}
	failure := RemoteError{"RuntimeError", "builtins", brief(err.Error())}
	if remote, ok := errors.AsType[*RemoteError](err); ok {
		failure = RemoteError{remote.Class, remote.Module, brief(remote.Message)}
	}
	return new(failure.failure())
}

// recentIDs remembers the latest requests. A sender whose connection broke before the broker's confirmation sends
// the same request again.
type recentIDs struct {
	mu    sync.Mutex
	known set.Of[string]
	order [1024]string
	next  int
}

// add reports whether id is new.
func (r *recentIDs) add(id string) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.known.Has(id) {
		return false
	}
	delete(r.known, r.order[r.next])
	r.known.Add(id)
	r.order[r.next] = id
	r.next = (r.next + 1) % len(r.order)
	return true
}
