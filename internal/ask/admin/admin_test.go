package admin

import (
	"context"
	"errors"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/sluice/sluice/pkg/report"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// echoNode answers with what it was asked. The target "slow" waits for release.
type echoNode struct {
	release  chan struct{}
	starting bool
	source   report.Source
}

func (n echoNode) Status() report.Status {
	return report.Status{Node: "n1", Synced: !n.starting, Source: n.source}
}

func (echoNode) ServiceNames() []string { return []string{"default/web"} }

func (echoNode) Owners() []report.Owner { return nil }

func (n echoNode) ExplainContext(_ context.Context, q report.Query) (report.Explanation, error) {
	switch q.Target {
	case "slow":
		<-n.release
	case "":
		return report.Explanation{}, errors.New("no target")
	}
	return report.Explanation{
		Target: q.Target, Frontends: []report.Frontend{{From: report.Client{Address: q.From}}},
	}, nil
}

func socketPath(t *testing.T) string { return filepath.Join(t.TempDir(), "run", "s") }

func listenOn(t *testing.T, path string) *Socket {
	t.Helper()
	server, err := Listen(path)
	if err != nil {
		t.Fatal(err)
	}
	return server
}

func serve(t *testing.T, server *Socket) (stop func()) {
	ctx, cancel := context.WithCancel(t.Context())
	node := echoNode{release: make(chan struct{})}
	var wg sync.WaitGroup
	wg.Go(func() {
		if err := server.Serve(ctx, node); err != nil {
			t.Error(err)
		}
		close(node.release)
	})
	t.Cleanup(wg.Wait)
	return func() { cancel(); wg.Wait() }
}

func wantUnreachable(t *testing.T, err error, cause string) {
	t.Helper()
	if !errors.Is(err, ErrUnreachable) || !strings.Contains(err.Error(), cause) {
		t.Errorf("got %v, want ErrUnreachable with %q", err, cause)
	}
}

func TestQuestions(t *testing.T) {
	ctx, client := t.Context(), Client{socketPath(t)}
	stop := serve(t, listenOn(t, client.Socket))

	brief, cancel := context.WithTimeout(ctx, 100*time.Millisecond)
	defer cancel()
	_, err := client.Explain(brief, report.Query{Target: "slow"})
	wantUnreachable(t, err, "no answer in time")

	// That question is still open, and holds up no other.
	if status, err := client.Status(ctx); err != nil || status.Node != "n1" {
		t.Errorf("status: %+v, %v", status, err)
	}
	for _, q := range []report.Query{
		{Target: "[fd00::1]:80/tcp&from=x", From: netip.MustParseAddr("fd00::2")}, {Target: "a/b"},
	} {
		e, err := client.Explain(ctx, q)
		if err != nil || e.Target != q.Target || e.Frontends[0].From.Address != q.From {
			t.Errorf("%+v arrived as %+v, %v", q, e, err)
		}
	}
	if _, err := client.Explain(ctx, report.Query{}); err == nil || err.Error() != "no target" {
		t.Errorf("the node's error arrived as %v", err)
	}
	if names, err := client.ServiceNames(ctx); err != nil || !slices.Equal(names, []string{"default/web"}) {
		t.Errorf("names: %q, %v", names, err)
	}

	stop()
	_, err = client.Status(ctx)
	wantUnreachable(t, err, "no such socket")
}

func TestBadRequests(t *testing.T) {
	for request, want := range map[string]int{
		"POST /status": http.StatusMethodNotAllowed, "GET /flush": http.StatusNotFound,
		"GET /explain?target=a&from=b": http.StatusBadRequest,
	} {
		method, target, _ := strings.Cut(request, " ")
		w := httptest.NewRecorder()
		handler(echoNode{}).ServeHTTP(w, httptest.NewRequest(method, target, nil))
		if w.Code != want {
			t.Errorf("%s: status %d, want %d", request, w.Code, want)
		}
	}
}

func TestOnlyTheOwnerGetsIn(t *testing.T) {
	path := socketPath(t)
	server := listenOn(t, path)
	for name, want := range map[string]os.FileMode{path: 0o600, filepath.Dir(path): 0o700} {
		if info, err := os.Stat(name); err != nil || info.Mode().Perm() != want {
			t.Errorf("%s: %v, %v; want mode %v", name, info, err, want)
		}
	}
	server.owner++
	serve(t, server)
	for range 1000 { // The daemon may hang up before, during or after the request.
		_, err := Client{path}.Status(t.Context())
		wantUnreachable(t, err, "hung up")
	}
}

func TestWhatIsAtThePath(t *testing.T) {
	path := socketPath(t)
	wantRefusal := func(path, cause string) {
		t.Helper()
		if _, err := Listen(path); err == nil || !strings.Contains(err.Error(), cause) {
			t.Errorf("got %v, want %q", err, cause)
		}
	}
	killed := listenOn(t, path).UnixListener
	killed.SetUnlinkOnClose(false)
	killed.Close()
	_, err := Client{path}.Status(t.Context())
	wantUnreachable(t, err, "not running")

	serve(t, listenOn(t, path))
	wantRefusal(path, "another process is listening")
	if _, err := (Client{path}).Status(t.Context()); err != nil {
		t.Errorf("the daemon that replaced the stale socket: %v", err)
	}

	if err := os.WriteFile(path+".txt", nil, 0o600); err != nil {
		t.Fatal(err)
	}
	wantRefusal(path+".txt", "is no socket")
	wantRefusal(path+strings.Repeat("x", maxSocketPath), "longer than")
}

// run starts a daemon's side of the socket.
func run(t *testing.T, path string, node Node) (stop func()) {
	ctx, cancel := context.WithCancel(t.Context())
	var wg sync.WaitGroup
	wg.Go(func() { Run(ctx, path, node) })
	t.Cleanup(wg.Wait)
	return func() { cancel(); wg.Wait() }
}

// awaitDaemon waits until the daemon with that source answers.
func awaitDaemon(t *testing.T, path, location string) {
	t.Helper()
	err := wait.PollUntilContextTimeout(t.Context(), 10*time.Millisecond, time.Minute, true,
		func(ctx context.Context) (bool, error) {
			status, err := Client{Socket: path}.Status(ctx)
			return err == nil && status.Source.Location == location, nil
		})
	if err != nil {
		t.Fatalf("the daemon %q does not answer: %v", location, err)
	}
}

func TestTheSurvivorGetsTheSocket(t *testing.T) {
	path := socketPath(t)
	stopOld := run(t, path, echoNode{source: report.Source{Location: "old"}})
	awaitDaemon(t, path, "old")
	run(t, path, echoNode{source: report.Source{Location: "new"}})
	awaitDaemon(t, path, "old")
	stopOld()
	awaitDaemon(t, path, "new")

	if err := os.RemoveAll(filepath.Dir(path)); err != nil {
		t.Fatal(err)
	}
	awaitDaemon(t, path, "new")
}

func TestALeavingDaemonKeepsOffItsSuccessorsSocket(t *testing.T) {
	path := socketPath(t)
	old := listenOn(t, path)
	if err := os.Remove(path); err != nil {
		t.Fatal(err)
	}
	serve(t, listenOn(t, path))
	if err := old.Serve(t.Context(), echoNode{}); err == nil {
		t.Error("it went on with a socket that nobody can reach")
	}
	if _, err := (Client{Socket: path}).Status(t.Context()); err != nil {
		t.Error(err)
	}
}

func TestExplainInAnOutage(t *testing.T) {
	source := report.Source{Error: "connection refused", StaleSince: time.Date(2026, 1, 31, 12, 0, 0, 0, time.UTC)}
	ask := func(node echoNode, target string) (report.Explanation, error) {
		path := socketPath(t)
		run(t, path, node)
		awaitDaemon(t, path, "")
		return Client{Socket: path}.Explain(t.Context(), report.Query{Target: target})
	}
	want := []string{"stale since 2026-01-31T12:00:00Z, so later changes are missing: connection refused"}
	if e, err := ask(echoNode{source: source}, "a/b"); err != nil || !slices.Equal(e.Notes, want) {
		t.Errorf("got the notes %q and %v, want %q", e.Notes, err, want)
	}
	_, err := ask(echoNode{source: source, starting: true}, "")
	if !errors.Is(err, ErrNotReady) || !strings.HasSuffix(err.Error(), source.Error) {
		t.Errorf("after a restart: %v", err)
	}
}
