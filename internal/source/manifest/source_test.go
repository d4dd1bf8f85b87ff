package manifest

import (
	"context"
	"errors"
	"os"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/goleak"

	"github.com/sluice/sluice/internal/model"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const patience = time.Minute

var (
	moved      = edit(both, "10.244.0.5", "10.244.0.7")
	movedState = edit(bothState, "10.244.0.5", "10.244.0.7")
)

type follower struct {
	*Source
	t      *testing.T
	states chan string
}

func newFollower(t *testing.T, path string, removalDebounce time.Duration) follower {
	f := follower{t: t, states: make(chan string, 100)}
	f.Source = New(path, "ours", func(u *model.Update) { f.states <- state(u) })
	f.removalDebounce = removalDebounce
	return f
}

// follow starts on a path that holds both, and waits for the first update.
func follow(t *testing.T, path string, removalDebounce time.Duration) follower {
	t.Parallel()
	f := newFollower(t, path, removalDebounce)
	var wg sync.WaitGroup
	wg.Go(func() {
		if err := f.Run(t.Context()); err != nil {
			t.Error(err)
		}
	})
	t.Cleanup(wg.Wait)
	f.next(bothState)
	return f
}

// next checks the very next update, so that none in between goes unseen.
func (f follower) next(want string) {
	f.t.Helper()
	select {
	case got := <-f.states:
		if got != want {
			f.t.Fatalf("got %q, want %q", got, want)
		}
	case <-time.After(patience):
		f.t.Fatalf("no update; want %q; status %+v", want, f.Status())
	}
}

func (f follower) awaitError(want string) {
	f.t.Helper()
	deadline := time.Now().Add(patience)
	for ; !strings.Contains(f.Status().Error, want); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			f.t.Fatalf("status %+v, want the error %q", f.Status(), want)
		}
	}
}

func TestWaysOfSaving(t *testing.T) {
	saves := map[string]func(t *testing.T, path string, pause func()){
		"in place": func(t *testing.T, path string, _ func()) { write(t, path, moved) },
		"rename over it": func(t *testing.T, path string, pause func()) {
			write(t, path+".tmp", moved)
			pause()
			check(t, os.Rename(path+".tmp", path))
		},
		"move it away first": func(t *testing.T, path string, pause func()) {
			check(t, os.Rename(path, path+"~"))
			pause()
			write(t, path, moved)
		},
		"empty it first": func(t *testing.T, path string, pause func()) {
			write(t, path, "")
			pause()
			write(t, path, moved)
		},
		"a writer that pauses at a valid half": func(_ *testing.T, path string, pause func()) {
			file := must(os.Create(path))
			defer file.Close()
			must(file.WriteString(moved[:len(service)]))
			pause()
			must(file.WriteString(moved[len(service):]))
		},
	}
	for name, save := range saves {
		for kind, suffix := range map[string]string{"folder": "", "file": "/web.yaml"} {
			t.Run(name+", "+kind, func(t *testing.T) {
				dir := t.TempDir()
				write(t, dir+"/web.yaml", both)
				f := newFollower(t, dir+suffix, patience)
				// Two steps see a change and read it, so the Source meets every state.
				pause := func() { f.step(t.Context()); f.step(t.Context()) }
				pause()
				f.next(bothState)
				save(t, dir+"/web.yaml", pause)
				pause()
				f.next(movedState)
			})
		}
	}
}

func TestConfigMapSwap(t *testing.T) {
	dir := t.TempDir()
	publish := func(version, text string) {
		write(t, dir+"/"+version+"/web.yaml", text)
		check(t, os.Symlink(version, dir+"/..data_tmp"))
		check(t, os.Rename(dir+"/..data_tmp", dir+"/..data"))
	}
	publish("..1", both)
	check(t, os.Symlink("..data/web.yaml", dir+"/web.yaml"))
	f := follow(t, dir, patience)
	publish("..2", moved)
	check(t, os.RemoveAll(dir+"/..1"))
	f.next(movedState)
}

func TestLinkIntoAnotherFolder(t *testing.T) {
	dir, elsewhere := t.TempDir(), t.TempDir()
	write(t, elsewhere+"/web.yaml", both)
	check(t, os.Symlink(elsewhere+"/web.yaml", dir+"/web.yaml"))
	f := follow(t, dir, patience)
	write(t, elsewhere+"/web.yaml", moved)
	f.next(movedState)
}

func TestFaultsKeepTheLastGoodState(t *testing.T) {
	dir := t.TempDir() + "/manifests"
	write(t, dir+"/web.yaml", both)
	f := follow(t, dir, 0)

	write(t, dir+"/web.yaml", edit(moved, "port: 80", "port: eighty"))
	f.awaitError(dir + "/web.yaml:8: spec.ports[0].port: expected a whole number")
	stale := f.Status().StaleSince
	check(t, os.Rename(dir, dir+".old"))
	f.awaitError(dir + ": no such file or directory")
	if since := f.Status().StaleSince; since.IsZero() || !since.Equal(stale) {
		t.Errorf("stale since %v, and after a second fault since %v", stale, since)
	}

	write(t, dir+".new/web.yaml", moved)
	check(t, os.Rename(dir+".new", dir))
	f.next(movedState)
	if status := f.Status(); status.Error != "" || status.LastContact.IsZero() || !status.StaleSince.IsZero() {
		t.Errorf("status after recovery: %+v", status)
	}
}

func TestRemovalTakesEffect(t *testing.T) {
	dir := t.TempDir()
	write(t, dir+"/service.yaml", service)
	write(t, dir+"/slice.yaml", slice)
	f := follow(t, dir, removalDebounce)
	write(t, dir+"/slice.yaml", "")
	f.next("default/web [10.96.0.10] 80/tcp")
	check(t, os.Remove(dir+"/service.yaml"))
	f.next("")
}

func TestANewerSaveCancelsARead(t *testing.T) {
	dir := t.TempDir()
	write(t, dir+"/web.yaml", both)
	synctest.Test(t, func(t *testing.T) {
		s := New(dir, "", nil)
		ctx, stop := s.untilChanged(t.Context(), must(takeSnapshot(dir)))
		defer stop()
		time.Sleep(time.Second)
		if ctx.Err() != nil {
			t.Fatal("cancelled without a save")
		}
		write(t, dir+"/web.yaml", both+"# newer\n")
		time.Sleep(time.Second)
		_, err := readPaths(ctx, []string{Stdin}, strings.NewReader(both+"---\n{broken"), "")
		if !errors.Is(err, context.Canceled) {
			t.Errorf("the read went on, to %v", err)
		}
	})
}

func TestUnusablePath(t *testing.T) {
	for path, want := range map[string]string{
		t.TempDir() + "/typo": "no such file", Stdin: "standard input", os.DevNull: "not a regular file",
	} {
		if err := New(path, "", nil).Run(t.Context()); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", path, err, want)
		}
	}
}
