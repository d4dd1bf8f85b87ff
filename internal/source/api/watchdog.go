package api

import (
	"io"
	"net"
	"net/http"
	"sync/atomic"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/util/connrotation"
	"k8s.io/klog/v2"
)

const (
	dialTimeout = 10 * time.Second
	keepAlive   = 30 * time.Second
)

// watchdog sees every request. It notes when data arrives, and closes the
// connection under a request that stays silent, so that the retry gets a new
// one. HTTP/2 pings find a dead peer sooner, but not a live one that has
// stopped serving, and HTTP/1 has none.
type watchdog struct {
	dialer  *connrotation.Dialer
	silence time.Duration
	started time.Time
	// contact is the time from started to the last data, or 0.
	contact atomic.Int64
	// lists counts the lists under way.
	lists atomic.Int32
	// cuts counts the times that silence closed the connection.
	cuts atomic.Uint64
}

// newWatchdog hooks a watchdog into config.
func newWatchdog(config *rest.Config, silence time.Duration) *watchdog {
	dial := config.Dial
	if dial == nil {
		dial = (&net.Dialer{Timeout: dialTimeout, KeepAlive: keepAlive}).DialContext
	}
	w := &watchdog{dialer: connrotation.NewDialer(dial), silence: silence, started: time.Now()}
	config.Dial = w.dialer.DialContext
	config.Wrap(func(next http.RoundTripper) http.RoundTripper { return guardedTransport{w, next} })
	return w
}

func (w *watchdog) touch() {
	w.contact.Store(int64(time.Since(w.started)))
}

func (w *watchdog) lastContact() time.Time {
	if contact := w.contact.Load(); contact != 0 {
		return w.started.Add(time.Duration(contact))
	}
	return time.Time{}
}

func (w *watchdog) lastContactOrStart() time.Time {
	return w.started.Add(time.Duration(w.contact.Load()))
}

func (w *watchdog) contactAge() time.Duration { return time.Since(w.lastContactOrStart()) }

type guardedTransport struct {
	watchdog *watchdog
	next     http.RoundTripper
}

func (t guardedTransport) RoundTrip(req *http.Request) (*http.Response, error) {
	g := t.watchdog.guard(req)
	resp, err := t.next.RoundTrip(req)
	if err != nil {
		g.release()
		return nil, err
	}
	g.body, g.accepted = resp.Body, resp.StatusCode == http.StatusOK
	g.heard()
	resp.Body = g
	return resp, nil
}

// guard times one request, and stands in for its response body.
type guard struct {
	watchdog *watchdog
	isWatch  bool
	limit    time.Duration
	timer    *time.Timer
	released atomic.Bool

	body     io.ReadCloser
	accepted bool
}

func (w *watchdog) guard(req *http.Request) *guard {
	g := &guard{watchdog: w, isWatch: req.URL.Query().Has("watch"), limit: wait.Jitter(w.silence, 0.2)}
	if !g.isWatch {
		w.lists.Add(1)
	}
	logger := klog.FromContext(req.Context()).WithValues("path", req.URL.Path) // Run has set it to level 2.
	g.timer = time.AfterFunc(time.Hour, func() { g.expire(logger) })
	g.timer.Reset(g.limit) // Only now, as expire uses g.timer.
	return g
}

func (g *guard) expire(logger klog.Logger) {
	switch {
	case g.released.Load():
	case g.isWatch && g.watchdog.lists.Load() > 0:
		// A slow list on the same connection has its own guard. Cutting it off
		// could keep it from ever finishing.
		g.timer.Reset(g.limit)
	default:
		// No warning: with an old etcd, an idle watch gets no bookmarks.
		logger.Info("The API server has been silent; reconnecting", "silence", g.limit.Round(time.Second))
		g.watchdog.cuts.Add(1)
		g.watchdog.dialer.CloseAll()
	}
}

func (g *guard) heard() {
	g.timer.Reset(g.limit)
	if g.accepted {
		g.watchdog.touch()
	}
}

func (g *guard) release() {
	g.timer.Stop()
	if !g.released.Swap(true) && !g.isWatch {
		g.watchdog.lists.Add(-1)
	}
}

func (g *guard) Read(p []byte) (int, error) {
	n, err := g.body.Read(p)
	if n > 0 {
		g.heard()
	}
	return n, err
}

func (g *guard) Close() error {
	g.release()
	return g.body.Close()
}
