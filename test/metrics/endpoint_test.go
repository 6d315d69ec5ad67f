//go:build e2e

package metrics

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"

	"shunt/lab"
	"shunt/lab/labtest"
)

// endpoint is an agent's metrics port, as seen from one namespace.
type endpoint struct {
	from    *lab.Namespace
	address string
}

func (e endpoint) get(ctx context.Context, path string) (code int, body string, err error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://"+e.address+path, nil)
	if err != nil {
		return 0, "", err
	}
	client := http.Client{Transport: &http.Transport{DialContext: e.from.Dial, DisableKeepAlives: true}}
	response, err := client.Do(request)
	if err != nil {
		return 0, "", err
	}
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	return response.StatusCode, string(text), err
}

var agentLabel = regexp.MustCompile(`\{agent="l[23]"\}|agent="l[23]",`)

// value returns the value of a series, which is written without its label "agent".
func (e endpoint) value(t *testing.T, series string) float64 {
	t.Helper()
	_, body, err := e.get(t.Context(), "/metrics")
	labtest.Must(t, err)
	for line := range strings.SplitSeq(agentLabel.ReplaceAllString(body, ""), "\n") {
		if text, found := strings.CutPrefix(line, series+" "); found {
			value, err := strconv.ParseFloat(text, 64)
			labtest.Must(t, err)
			return value
		}
	}
	t.Fatalf("%s has no series %s:\n%s", e.address, series, body)
	return 0
}

// await paces its checks, because a scrape reads the whole flow cache.
func await(t *testing.T, check func() error) {
	t.Helper()
	labtest.T{TB: t, Pace: 200 * time.Millisecond}.Await(check)
}

func (e endpoint) awaitValue(t *testing.T, series string, want float64) {
	t.Helper()
	await(t, func() error {
		if got := e.value(t, series); got != want {
			return fmt.Errorf("%s is %g, want %g", series, got, want)
		}
		return nil
	})
}

func (e endpoint) awaitAtLeast(t *testing.T, series string, want float64) {
	t.Helper()
	await(t, func() error {
		if got := e.value(t, series); got < want {
			return fmt.Errorf("%s is %g, want at least %g", series, got, want)
		}
		return nil
	})
}

func (e endpoint) awaitProbe(t *testing.T, path string, wantCode int, wantText string) {
	t.Helper()
	await(t, func() error {
		code, body, err := e.get(t.Context(), path)
		if err == nil && (code != wantCode || !strings.Contains(body, wantText)) {
			err = fmt.Errorf("%s answers %d %q, want %d %q", path, code, body, wantCode, wantText)
		}
		return err
	})
}
