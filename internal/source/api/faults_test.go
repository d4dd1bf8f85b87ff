package api

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"regexp"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/client-go/rest"
)

// script is an API server that answers the requests for Services with one
// handler after another, and then keeps a watch open. It has no slices or Nodes.
type script struct {
	mu       sync.Mutex
	handlers []http.HandlerFunc
	requests []request
}

type request struct {
	// summary is "list VERSION" or "watch VERSION".
	summary string
	*http.Request
	at time.Time
}

func play(t *testing.T, timing timing, handlers ...http.HandlerFunc) (*script, *follower) {
	s, config := stage(t, handlers...)
	return s, follow(t, config, timing)
}

func stage(t *testing.T, handlers ...http.HandlerFunc) (*script, *rest.Config) {
	s := &script{handlers: handlers}
	server := httptest.NewUnstartedServer(s)
	server.EnableHTTP2 = true
	server.StartTLS()
	t.Cleanup(server.Close)
	return s, &rest.Config{Host: server.URL, QPS: -1, TLSClientConfig: rest.TLSClientConfig{Insecure: true}}
}

func (s *script) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	w.Header().Set("Content-Type", "application/json")
	verb, handler := "list", list("1")
	if r.URL.Query().Has("watch") {
		verb, handler = "watch", silent
	}
	if strings.HasSuffix(r.URL.Path, "/services") {
		s.mu.Lock()
		if n := len(s.requests); n < len(s.handlers) {
			handler = s.handlers[n]
		}
		s.requests = append(s.requests,
			request{strings.TrimSpace(verb + " " + r.FormValue("resourceVersion")), r, time.Now()})
		s.mu.Unlock()
	}
	handler(w, r)
}

// expect waits for the first requests for Services, and checks them.
func (s *script) expect(t *testing.T, want ...string) (requests []request) {
	t.Helper()
	eventually(t, func() error {
		s.mu.Lock()
		defer s.mu.Unlock()
		requests = slices.Clone(s.requests)
		if len(requests) < len(want) {
			return fmt.Errorf("only %d requests, want %q", len(requests), want)
		}
		return nil
	})
	for i, summary := range want {
		if requests[i].summary != summary {
			t.Fatalf("request %d is %q, want %q", i, requests[i].summary, want)
		}
	}
	return requests
}

func serviceJSON(name, version string) string {
	return fmt.Sprintf(`{"kind":"Service","apiVersion":"v1",`+
		`"metadata":{"namespace":"n","name":%q,"resourceVersion":%q},"spec":{"clusterIP":"10.0.0.1"}}`, name, version)
}

func page(version, next string, names ...string) http.HandlerFunc {
	var items []string
	for _, name := range names {
		items = append(items, serviceJSON(name, version))
	}
	return send(fmt.Sprintf(`{"metadata":{"resourceVersion":%q,"continue":%q},"items":[%s]}`, version, next,
		strings.Join(items, ",")))
}

func list(version string, names ...string) http.HandlerFunc { return page(version, "", names...) }

func event(kind, object string) http.HandlerFunc {
	return send(fmt.Sprintf(`{"type":%q,"object":%s}`+"\n", kind, object))
}

func send(body string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, body) }
}

func statusJSON(err *apierrors.StatusError) string {
	err.ErrStatus.Kind, err.ErrStatus.APIVersion = "Status", "v1"
	return string(must(json.Marshal(err.ErrStatus)))
}

func refuse(err *apierrors.StatusError) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		w.WriteHeader(int(err.ErrStatus.Code))
		send(statusJSON(err))(w, r)
	}
}

// silent sends what has been written so far, and then nothing.
func silent(w http.ResponseWriter, r *http.Request) {
	w.(http.Flusher).Flush()
	<-r.Context().Done()
}

func then(first, second http.HandlerFunc) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) { first(w, r); second(w, r) }
}

func TestExpiredWatchListsAgain(t *testing.T) {
	s, f := play(t, quickTiming,
		list("5", "a", "b"),
		event("ERROR", statusJSON(apierrors.NewResourceExpired("too old"))),
		list("9", "b", "c"))
	requests := s.expect(t, "list 0", "watch 5", "list 5", "watch 9")
	f.await(t, "b c")
	if gap := requests[2].at.Sub(requests[1].at); gap < quickTiming.backoff.Duration {
		t.Errorf("listed again after %v, without backoff", gap)
	}
	first, later := requests[0].Header.Get("Accept-Encoding"), requests[2].Header.Get("Accept-Encoding")
	if first != "identity" || later != "gzip" {
		t.Errorf("the first list accepts %q and the second %q; only the second should be compressed", first, later)
	}
	for _, r := range requests {
		if r.FormValue("limit") != "" {
			t.Errorf("%s has a limit, so it might not come from the cache", r.URL)
		}
	}
	if got := f.metric(t, "sluice_api_lists_total", "services"); got != 2 {
		t.Errorf("sluice_api_lists_total = %v, want 2", got)
	}
}

func TestExpiredListIsReadInPages(t *testing.T) {
	s, f := play(t, quickTiming,
		refuse(apierrors.NewResourceExpired("too old")), page("7", "next", "a"), list("7", "b"))
	requests := s.expect(t, "list 0", "list", "list", "watch 7")
	f.await(t, "a b")
	if got := requests[2].URL.Query(); got.Get("continue") != "next" || got.Get("limit") == "" {
		t.Errorf("the second page was asked for with %v", got)
	}
}

func TestThrottling(t *testing.T) {
	s, f := play(t, quickTiming,
		refuse(apierrors.NewTooManyRequests("busy", 1)),
		list("5", "a"),
		refuse(apierrors.NewTooManyRequests("busy", 0)),
		refuse(apierrors.NewTooManyRequests("busy", 0)),
		then(event("ADDED", serviceJSON("b", "6")), silent))
	requests := s.expect(t, "list 0", "list 0", "watch 5", "watch 5", "watch 5")
	f.await(t, "a b")
	for i, least := range map[int]time.Duration{
		1: time.Second, 3: quickTiming.backoff.Duration, 4: 2 * quickTiming.backoff.Duration,
	} {
		if gap := requests[i].at.Sub(requests[i-1].at); gap < least {
			t.Errorf("request %d came after %v, want at least %v", i, gap, least)
		}
	}
	if got := f.metric(t, "sluice_api_errors_total", "throttled", "services"); got != 3 {
		t.Errorf("sluice_api_errors_total = %v, want 3", got)
	}
	if got := f.Status().Error; got != "" {
		t.Errorf("the status still says %q", got)
	}
}

func TestSilenceMakesANewConnection(t *testing.T) {
	timing := quickTiming
	timing.silence = 2 * time.Second
	neverAnswer := func(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() }
	cases := map[string]struct {
		first, second http.HandlerFunc
		want          []string
	}{
		"watch resumes from its bookmark": {list("5", "a"), then(event("BOOKMARK", serviceJSON("", "8")), silent),
			[]string{"list 0", "watch 5", "watch 8"}},
		"list without an answer": {neverAnswer, list("5", "a"), []string{"list 0", "list 0"}},
		"list that stalls": {then(send(`{"items":[`+serviceJSON("x", "1")), silent), list("5", "a"),
			[]string{"list 0", "list 0"}},
	}
	for name, c := range cases {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s, f := play(t, timing, c.first, c.second)
			requests := s.expect(t, c.want...)
			f.await(t, "a")
			if last := len(c.want) - 1; requests[last].RemoteAddr == requests[last-1].RemoteAddr {
				t.Error("the retry used the same connection")
			}
		})
	}
}

// roundTripper answers requests without a network, as a simulated clock needs.
type roundTripper func(*http.Request) (*http.Response, error)

func (r roundTripper) RoundTrip(req *http.Request) (*http.Response, error) { return r(req) }

func TestSlowListOutlastsSilentWatches(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := newWatchdog(&rest.Config{}, time.Minute)
		client := http.Client{Transport: guardedTransport{w, roundTripper(func(*http.Request) (*http.Response, error) {
			return &http.Response{StatusCode: http.StatusOK, Body: io.NopCloser(strings.NewReader("0123456789"))}, nil
		})}}
		watch, err := client.Get("http://api/nodes?watch=true")
		check(t, err)
		defer watch.Body.Close()
		list, err := client.Get("http://api/services")
		check(t, err)
		defer list.Body.Close()
		for range 10 {
			time.Sleep(50 * time.Second)
			must(list.Body.Read(make([]byte, 1)))
		}
		if w.cuts.Load() != 0 {
			t.Error("a silent watch cut off a list that was still arriving")
		}
		check(t, list.Body.Close())
		time.Sleep(2 * time.Minute)
		if w.cuts.Load() != 1 {
			t.Errorf("after the list, the silent watch was cut off %d times", w.cuts.Load())
		}
	})
}

func TestAGarbledEventMakesItListAgain(t *testing.T) {
	for _, garbage := range []http.HandlerFunc{
		send("<html>Sign in</html>"), event("ADDED", `{"spec":7}`), send("\x00\x00\x00\x01\xff"),
	} {
		s, f := play(t, quickTiming, list("5", "a"), then(garbage, silent), list("9", "b"))
		s.expect(t, "list 0", "watch 5", "list 5", "watch 9")
		f.await(t, "b")
	}
}

func TestARestartAsksForTheLatestState(t *testing.T) {
	s, config := stage(t, refuse(apierrors.NewServiceUnavailable("etcd is down")), list("5", "a"),
		event("ERROR", statusJSON(apierrors.NewResourceExpired("too old"))))
	follow(t, config, quickTiming, func(s *Source) { s.Restart = true })
	for _, r := range s.expect(t, "list", "list", "watch 5", "list 5") {
		if r.FormValue("limit") != "" {
			t.Errorf("%s has a limit, so it might not come from the cache", r.URL)
		}
	}
}

// The REST client's own watch hides both of these errors.
func TestAnOutageIsSeenAndLoggedOnce(t *testing.T) {
	for cause, failure := range map[string]error{"i/o timeout": os.ErrDeadlineExceeded, "EOF": io.EOF} {
		s, config := stage(t, list("5", "a"), then(event("ADDED", serviceJSON("b", "6")), silent))
		var down atomic.Bool
		config.Dial = func(ctx context.Context, network, address string) (net.Conn, error) {
			if down.Load() {
				return nil, &net.OpError{Op: "dial", Net: network, Err: failure}
			}
			return new(net.Dialer).DialContext(ctx, network, address)
		}
		f := follow(t, config, quickTiming)
		f.await(t, "a b")
		heard := f.Status().LastContact

		down.Store(true)
		eventually(t, func() error {
			f.watchdog.dialer.CloseAll()
			if f.metric(t, "sluice_api_errors_total", "connection", "services") < 3 {
				return fmt.Errorf("too few errors; status %+v", f.Status())
			}
			return nil
		})
		// The watch of another resource may have begun meanwhile, which is a contact too.
		status := f.Status()
		if status.Error != cause || status.StaleSince.Before(heard) || status.StaleSince.After(status.LastContact) {
			t.Errorf("status %+v, want the error %q, and stale since the last contact", status, cause)
		}

		down.Store(false)
		s.expect(t, "list 0", "watch 5", "watch 6")
		eventually(t, func() error {
			if status := f.Status(); status.Error != "" || !status.StaleSince.IsZero() {
				return fmt.Errorf("status after the outage: %+v", status)
			}
			return nil
		})
		want := `^.*"Reading Services from the API server" server="` + config.Host +
			`.*\n.*; the rules stay as they are.*\n.*answers again.*\n$`
		if log := f.log(); !regexp.MustCompile(want).MatchString(log) {
			t.Errorf("the log is\n%swant %s", log, want)
		}
	}
}

func TestOldServerRefusesTheFieldSelector(t *testing.T) {
	s, f := play(t, quickTiming, refuse(apierrors.NewBadRequest("field label not supported: spec.clusterIP")),
		list("5", "a"))
	requests := s.expect(t, "list 0", "list 0", "watch 5")
	f.await(t, "a")
	for i, want := range []string{"spec.clusterIP!=None", "", ""} {
		if got := requests[i].FormValue("fieldSelector"); got != want {
			t.Errorf("request %d has the field selector %q, want %q", i, got, want)
		}
	}
}

func TestRefusalsAreNoContact(t *testing.T) {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		http.Error(w, "no", http.StatusForbidden)
	}))
	t.Cleanup(server.Close)
	f := follow(t, &rest.Config{Host: server.URL}, quickTiming)
	started := time.Now()
	eventually(t, func() error {
		if f.metric(t, "sluice_api_errors_total", "denied", "nodes") < 3 {
			return fmt.Errorf("too few errors; status %+v", f.Status())
		}
		return nil
	})
	if status := f.Status(); !status.LastContact.IsZero() || status.Error == "" || f.state() != "incomplete" {
		t.Errorf("status %+v, state %q", status, f.state())
	}
	if waited := time.Since(started).Seconds(); f.metric(t, "sluice_api_last_contact_age_seconds") < waited {
		t.Errorf("the age of the last contact is below the %v s since the start", waited)
	}

	_, f = play(t, quickTiming)
	f.await(t, "")
	if contact := f.Status().LastContact; contact.Before(started) {
		t.Errorf("last contact %v after complete lists", contact)
	}
}
