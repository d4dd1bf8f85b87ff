package manifest

import (
	"context"
	"errors"
	"path/filepath"
	"sync"
	"time"

	"github.com/fsnotify/fsnotify"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"

	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/pkg/report"
)

const (
	// pollInterval bounds the delay where inotify is blind: network file
	// systems, and the far end of a symbolic link.
	pollInterval = time.Second
	// debounce is how long files must stay unchanged before they are read.
	debounce = 50 * time.Millisecond
	// removalDebounce takes its place when a file has gone or been emptied.
	removalDebounce = time.Second
	// writerTimeout is how long an idle writer can hold back a change.
	writerTimeout = time.Minute
)

// Source follows a file or a folder of manifests.
type Source struct {
	path, nodeName  string
	sink            func(*model.Update)
	removalDebounce time.Duration

	// seen is the latest snapshot, unchanged since seenAt. tried is the last one
	// that was read, and good the last one that was read without error.
	seen, tried, good snapshot
	seenAt            time.Time

	mu     sync.Mutex
	status report.Source
}

// New returns a Source that hands sink the whole content after each change.
func New(path, nodeName string, sink func(*model.Update)) *Source {
	return &Source{
		path: path, nodeName: nodeName, sink: sink, removalDebounce: removalDebounce,
		status: report.Source{Kind: report.SourceManifests, Location: path},
	}
}

// Status tells when the files were last read, and what is wrong with them.
func (s *Source) Status() report.Source {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.status
}

// Run follows the files until ctx ends. It fails only if the path is unusable
// from the start. While any file is broken or missing, the sink hears nothing.
func (s *Source) Run(ctx context.Context) error {
	if s.path == Stdin {
		return errors.New("standard input cannot be followed for changes; name a file or a folder")
	} else if _, err := s.snapshot(); err != nil {
		return err
	}
	watcher, err := fsnotify.NewWatcher()
	if err != nil {
		klog.FromContext(ctx).Error(err, "No inotify; polling the manifests instead", "interval", pollInterval)
		wait.UntilWithContext(ctx, func(ctx context.Context) { s.step(ctx) }, pollInterval/2)
		return nil
	}
	defer watcher.Close()
	for {
		// A watch stays with a file that is replaced, so it is made anew.
		// Polling covers for one that fails.
		_ = watcher.Add(filepath.Dir(filepath.Clean(s.path)))
		_ = watcher.Add(s.path)
		next := debounce
		if s.step(ctx) {
			next = pollInterval
		}
		stepped := time.Now()
		// An event only brings the next step forward, so that a busy folder costs little.
		for due := time.NewTimer(next); time.Since(stepped) < next; {
			select {
			case <-ctx.Done():
				return nil
			case <-due.C:
			case <-watcher.Errors:
			case <-watcher.Events:
				next = debounce
				due.Reset(next - time.Since(stepped))
			}
		}
	}
}

// step reads the files if they have changed and come to rest. It reports
// whether nothing is left to wait for.
func (s *Source) step(ctx context.Context) (idle bool) {
	now, err := s.snapshot()
	if s.seenAt.IsZero() || !now.equal(s.seen) {
		s.seen, s.seenAt = now, time.Now()
		return false
	}
	if now != nil && now.equal(s.tried) {
		return true
	}
	if now.lostContent(s.good) && time.Since(s.seenAt) < s.removalDebounce || now.beingWritten(writerTimeout) {
		return false
	}
	var result *Result
	if err == nil {
		reading, stop := s.untilChanged(ctx, now)
		result, err = readPaths(reading, now.names(), nil, s.nodeName)
		stop()
		if errors.Is(err, context.Canceled) || s.changedSince(now) {
			return false
		}
	}
	s.tried = now
	if err != nil {
		s.fail(ctx, err)
	} else {
		s.good = now
		s.deliver(ctx, result)
	}
	return true
}

// untilChanged returns a context that ends once the files differ from a snapshot.
func (s *Source) untilChanged(ctx context.Context, files snapshot) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancel(ctx)
	go wait.UntilWithContext(ctx, func(context.Context) {
		if s.changedSince(files) {
			cancel()
		}
	}, 4*debounce)
	return ctx, cancel
}

// snapshot refuses a pipe or a device, which a single read may take.
func (s *Source) snapshot() (snapshot, error) {
	files, err := takeSnapshot(s.path)
	if info := files[s.path]; info != nil && !info.Mode().IsRegular() {
		return nil, fileError(s.path, errors.New("not a regular file, so it cannot be followed for changes"))
	}
	return files, err
}

func (s *Source) changedSince(earlier snapshot) bool {
	now, _ := s.snapshot()
	return !now.equal(earlier)
}

func (s *Source) fail(ctx context.Context, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.status.StaleSince.IsZero() {
		s.status.StaleSince = time.Now()
	}
	if s.status.Error != err.Error() {
		s.status.Error = err.Error()
		klog.FromContext(ctx).Error(err, "Cannot read the manifests; the last good rules stay")
	}
}

func (s *Source) deliver(ctx context.Context, result *Result) {
	logger := klog.FromContext(ctx)
	for _, warning := range result.Warnings {
		logger.Info("Doubtful manifest", "warning", warning)
	}
	logger.Info("Read the manifests", "path", s.path,
		"services", result.Services, "endpointSlices", result.EndpointSlices)
	s.mu.Lock()
	s.status.LastContact, s.status.StaleSince, s.status.Error = time.Now(), time.Time{}, ""
	s.mu.Unlock()
	s.sink(result.Update)
}
