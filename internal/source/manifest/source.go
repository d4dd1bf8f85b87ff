package manifest

import (
	"context"
	"path/filepath"
	"sync"
	"time"

	"github.com/fsnotify/fsnotify"
	"k8s.io/klog/v2"

	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/pkg/report"
)

const (
	// pollInterval bounds the delay where inotify is blind: network file
	// systems, and the far end of a symbolic link.
	pollInterval = time.Second
	// settleTime is how long files must stay unchanged before they are read.
	settleTime = 50 * time.Millisecond
	// lossSettleTime takes its place when a file has gone or been emptied.
	lossSettleTime = time.Second
	// writerPatience is how long an idle writer can hold back a change.
	writerPatience = time.Minute
)

// Source follows a file or a folder of manifests.
type Source struct {
	path, nodeName string
	sink           func(*model.Update)
	lossSettleTime time.Duration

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
		path: path, nodeName: nodeName, sink: sink, lossSettleTime: lossSettleTime,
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
	if _, err := takeSnapshot(s.path); err != nil {
		return err
	}
	changes, stop := s.notifications(ctx)
	defer stop()
	for {
		wait := settleTime
		if s.step(ctx) {
			wait = pollInterval
		}
		// The first part is not cut short, so that a busy folder costs little.
		time.Sleep(settleTime)
		select {
		case <-ctx.Done():
			return nil
		case <-changes:
		case <-time.After(wait - settleTime):
		}
	}
}

// notifications signals when something happens in or next to the path.
func (s *Source) notifications(ctx context.Context) (changes <-chan struct{}, stop func()) {
	logger := klog.FromContext(ctx)
	watcher, err := fsnotify.NewWatcher()
	if err != nil {
		logger.Error(err, "No inotify; polling the manifests instead", "interval", pollInterval)
		return nil, func() {}
	}
	// A watch stays with a file that is replaced, so it is made anew after
	// each event. Polling covers for one that fails.
	watch := func() {
		_ = watcher.Add(filepath.Dir(filepath.Clean(s.path)))
		_ = watcher.Add(s.path)
	}
	watch()
	signal := make(chan struct{}, 1)
	var wg sync.WaitGroup
	wg.Go(func() {
		for open := true; open; {
			select {
			case _, open = <-watcher.Events:
			case _, open = <-watcher.Errors:
			}
			select {
			case signal <- struct{}{}:
				watch()
			default:
			}
		}
	})
	return signal, func() { watcher.Close(); wg.Wait() }
}

// step reads the files if they have changed and come to rest. It reports
// whether nothing is left to wait for.
func (s *Source) step(ctx context.Context) (idle bool) {
	now, err := takeSnapshot(s.path)
	if s.seenAt.IsZero() || !now.equal(s.seen) {
		s.seen, s.seenAt = now, time.Now()
		return false
	}
	if now != nil && now.equal(s.tried) {
		return true
	}
	if now.lostContent(s.good) && time.Since(s.seenAt) < s.lossSettleTime || now.beingWritten(writerPatience) {
		return false
	}
	var result *Result
	if err == nil {
		result, err = Read(now.names(), nil, s.nodeName)
		if after, _ := takeSnapshot(s.path); !after.equal(now) {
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
	logger.Info("Read the manifests", "path", s.path, "services", result.Services, "endpointSlices", result.EndpointSlices)
	s.mu.Lock()
	s.status.LastContact, s.status.StaleSince, s.status.Error = time.Now(), time.Time{}, ""
	s.mu.Unlock()
	s.sink(result.Update)
}
