package api

import (
	"context"
	"fmt"
	"math"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/rest"
	"k8s.io/component-base/metrics"
	"k8s.io/klog/v2"
	"k8s.io/klog/v2/textlogger"

	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/test/lab"
)

func TestMain(m *testing.M) {
	lab.Enter()
	m.Run()
}

var quickTiming = timing{
	silence: time.Minute,
	rewatch: 10 * time.Millisecond,
	backoff: wait.Backoff{
		Duration: 20 * time.Millisecond, Factor: 2, Jitter: 1, Cap: 500 * time.Millisecond, Steps: math.MaxInt32,
	},
}

// follower is a running Source and the state that its updates add up to.
type follower struct {
	*Source
	registry metrics.KubeRegistry
	mu       sync.Mutex
	store    *model.Store
	lines    []string
}

// log returns what the Source has logged at the default level.
func (f *follower) log() string {
	f.mu.Lock()
	defer f.mu.Unlock()
	return strings.Join(f.lines, "")
}

func (f *follower) Write(line []byte) (int, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.lines = append(f.lines, string(line))
	return len(line), nil
}

func follow(t *testing.T, config *rest.Config, timing timing, edits ...func(*Source)) *follower {
	t.Helper()
	f := &follower{store: model.NewStore(), registry: metrics.NewKubeRegistry()}
	var err error
	f.Source, err = newSource(config, "ours", func(u *model.Update) {
		f.mu.Lock()
		defer f.mu.Unlock()
		f.store.Apply(u)
	}, timing)
	if err != nil {
		t.Fatal(err)
	}
	f.Register(f.registry)
	for _, edit := range edits {
		edit(f.Source)
	}
	ctx := klog.NewContext(t.Context(), textlogger.NewLogger(textlogger.NewConfig(textlogger.Output(f))))
	var wg sync.WaitGroup
	wg.Go(func() { f.Run(ctx) })
	t.Cleanup(wg.Wait)
	return f
}

// state lists the Services outside "kubernetes" with their endpoints, then the Node's zone.
func (f *follower) state() string {
	f.mu.Lock()
	defer f.mu.Unlock()
	if !f.store.Complete() {
		return "incomplete"
	}
	var words []string
	for _, name := range slices.SortedFunc(f.store.Names(), model.CompareNames) {
		word := name.Name
		for _, slice := range f.store.Entry(name).Slices {
			for _, endpoint := range slice.Endpoints {
				word += "+" + endpoint.Addr.String()
			}
		}
		if name.Name != "kubernetes" {
			words = append(words, word)
		}
	}
	if node := f.store.Node(); node != nil {
		words = append(words, "zone="+node.Zone)
	}
	return strings.Join(words, " ")
}

func (f *follower) await(t *testing.T, want string) {
	t.Helper()
	eventually(t, func() error {
		if got := f.state(); got != want {
			return fmt.Errorf("state is %q, want %q", got, want)
		}
		return nil
	})
}

// metric returns the value of the series with these label values, in the order of their names.
func (f *follower) metric(t *testing.T, name string, labels ...string) float64 {
	t.Helper()
	families, err := f.registry.Gather()
	if err != nil {
		t.Fatal(err)
	}
	for _, family := range families {
		for _, m := range family.GetMetric() {
			var values []string
			for _, label := range m.GetLabel() {
				values = append(values, label.GetValue())
			}
			if family.GetName() == name && slices.Equal(values, labels) {
				return m.GetCounter().GetValue() + m.GetGauge().GetValue()
			}
		}
	}
	return 0
}

func eventually(t *testing.T, check func() error) {
	t.Helper()
	if err := lab.Eventually(context.Background(), 2*time.Minute, check); err != nil {
		t.Fatal(err)
	}
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}
