package admin

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"iter"
	"net/http"
)

// maxQuery is the size of the longest request for a stream.
const maxQuery = 4096

// OfferStream has Serve answer a query for a topic with a stream of values, which open must end when its context does. The
// client's Follow returns when open has.
func OfferStream[Q, T any](socket *Socket, topic Topic, open func(context.Context, Q) (iter.Seq[T], error)) {
	socket.mux.HandleFunc("GET /"+string(topic), func(w http.ResponseWriter, r *http.Request) {
		var (
			query  Q
			values iter.Seq[T]
		)
		// The server notices that a client has gone only once the request has been read to its end.
		text, err := io.ReadAll(http.MaxBytesReader(w, r.Body, maxQuery))
		if err == nil {
			err = json.Unmarshal(text, &query)
		}
		if err == nil {
			values, err = open(r.Context(), query)
		}
		if err != nil {
			http.Error(w, err.Error(), http.StatusServiceUnavailable)
			return
		}
		w.Header().Set("Content-Type", "application/jsonl")
		encoder, response := json.NewEncoder(w), http.NewResponseController(w)
		_ = response.Flush() // Fails only if the client has gone, which ends the stream.
		for value := range values {
			if encoder.Encode(value) != nil || response.Flush() != nil {
				return
			}
		}
	})
}

// Stream is what an agent sends of a topic.
type Stream[T any] struct {
	agent   Agent
	body    io.Closer
	decoder *json.Decoder
}

// Follow asks a running agent for a stream of values of type T, which lasts until ctx ends or it is closed.
func Follow[T, Q any](ctx context.Context, runDir string, agent Agent, topic Topic, query Q) (*Stream[T], error) {
	text, err := json.Marshal(query)
	if err != nil {
		return nil, err
	}
	body, err := request(ctx, runDir, agent, topic, text, 0)
	if err != nil {
		return nil, err
	}
	return &Stream[T]{agent, body, json.NewDecoder(body)}, nil
}

// Next waits for a value.
func (s *Stream[T]) Next() (value T, err error) {
	switch err := s.decoder.Decode(&value); {
	case errors.Is(err, io.EOF), errors.Is(err, io.ErrUnexpectedEOF):
		return value, fmt.Errorf("%s has stopped", s.agent)
	case err != nil:
		return value, fmt.Errorf("read from %s: %w", s.agent, err)
	}
	return value, nil
}

// Close ends the stream.
func (s *Stream[T]) Close() { s.body.Close() }
