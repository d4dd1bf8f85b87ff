package bench

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sluice/sluice/test/lab"
	"github.com/sluice/sluice/test/scale/dataset"
	"github.com/sluice/sluice/test/scale/results"
	"github.com/sluice/sluice/test/scale/usage"
)

const logLines = 20

// errGaveUp is a result and no failure: the proxy took longer than Options.GiveUp.
var errGaveUp = errors.New("gave up")

// A session is one proxy's turn on one profile.
type session struct {
	*Bench
	profile dataset.Profile
	proxy   Proxy
	api     *apiServer
	data    *dataset.Cluster

	adjust func(*lab.ProxyOptions) // If not nil, it changes how a proxy is launched.

	node      *node
	process   *lab.Proxy
	peak      *usage.Peak
	stopPeak  func()
	nextGauge int
	log       bytes.Buffer

	startCost cost
	restCost  *cost // The idle and api measurements share one wait.

	probes, failedProbes atomic.Int64

	mu      sync.Mutex
	samples map[results.Metric][]float64
	gaveUp  map[results.Metric]bool
	order   []results.Metric
}

func (s *session) run(ctx context.Context) (err error) {
	defer func() {
		s.leaveNode()
		name := filepath.Join(s.LogDir, s.profile.FileName()+"-"+s.proxy.Name+".log")
		err = errors.Join(err, os.MkdirAll(s.LogDir, 0o755), os.WriteFile(name, s.log.Bytes(), 0o644))
	}()
	if s.wants(measureStart) || s.wants(measureConnect) ||
		slices.ContainsFunc(steps, func(st step) bool { return s.wants(st.name) }) {
		if err := s.runStarted(ctx); err != nil {
			return err
		}
	}
	for _, step := range ownNodeSteps {
		if err := s.runStep(ctx, step); err != nil {
			return err
		}
	}
	return nil
}

// runStarted does the cold start and everything that builds on it.
func (s *session) runStarted(ctx context.Context) error {
	err := s.measureStarts(ctx)
	s.publish()
	if errors.Is(err, errGaveUp) {
		s.logf("the start %v, so nothing else is measured", err)
		return nil
	} else if err != nil {
		return err
	}
	for _, step := range steps {
		if err := s.runStep(ctx, step); err != nil {
			return err
		}
	}
	if s.probes.Load() > 0 {
		s.add(results.FailedProbes, float64(s.failedProbes.Load()))
		s.publish()
	}
	return s.runStep(ctx,
		step{measureConnect, (*session).keepNode, func(s *session) bool { return s.profile.Endpoints > 0 }})
}

func (s *session) runStep(ctx context.Context, step step) error {
	if !s.wants(step.name) || (step.applies != nil && !step.applies(s)) {
		return nil
	}
	err := step.run(s, ctx)
	if errors.Is(err, errGaveUp) {
		s.logf("%s: %v", step.name, err)
	} else if err != nil {
		return fmt.Errorf("%s: %w", step.name, err)
	}
	s.publish()
	return nil
}

func (s *session) logf(format string, args ...any) {
	s.Logf("%s %s: %s", s.profile, s.proxy.Name, fmt.Sprintf(format, args...))
}

// add keeps a sample until the next publish.
func (s *session) add(metric results.Metric, value float64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.samples == nil {
		s.samples, s.gaveUp = map[results.Metric][]float64{}, map[results.Metric]bool{}
	}
	if s.samples[metric] == nil {
		s.order = append(s.order, metric)
	}
	s.samples[metric] = append(s.samples[metric], value)
}

func (s *session) startStopwatch(metric results.Metric) stopwatch {
	s.mu.Lock()
	defer s.mu.Unlock()
	sw := stopwatch{start: time.Now()}
	if earlier := s.samples[metric]; metric != "" && len(earlier) > 0 {
		sw.fastest = time.Duration(slices.Min(earlier) * float64(time.Second))
	}
	return sw
}

// addTime keeps the outcome of a wait, and passes its error on. Giving up on
// one sample marks the whole figure, since a median of the others would flatter.
func (s *session) addTime(metric results.Metric, took time.Duration, err error) error {
	if err != nil && !errors.Is(err, errGaveUp) {
		return err
	}
	s.add(metric, took.Seconds())
	s.mu.Lock()
	defer s.mu.Unlock()
	s.gaveUp[metric] = s.gaveUp[metric] || err != nil
	return err
}

func (s *session) key(metric results.Metric) results.Key {
	return results.Key{Profile: s.profile.String(), Proxy: s.proxy.Name, Metric: metric}
}

// publish turns the kept samples into figures. Those of the empty metric are dropped.
func (s *session) publish() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, metric := range s.order {
		switch {
		case metric == "":
		case s.gaveUp[metric]:
			s.Record(results.GaveUp(s.key(metric), s.GiveUp))
		default:
			s.Record(results.Measured(s.key(metric), s.samples[metric]...))
		}
	}
	s.samples, s.gaveUp, s.order = nil, nil, nil
}
