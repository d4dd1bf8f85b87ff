package reconciler

import (
	"testing"
	"time"

	"github.com/sluice/sluice/internal/model"
)

// endlessWeights always has new weights for the Service a.
type endlessWeights struct{ *world }

func (endlessWeights) Pending() bool { return true }

func (w endlessWeights) Take() []Service {
	defer w.enter()()
	return []Service{{nameOf("a"), w.wanted[nameOf("a")]}}
}

func (w *world) reweighs() (n int) {
	for _, result := range w.results {
		if result.Kind == Reweigh {
			n++
		}
	}
	return n
}

func span(first, count int) (numbers []int) {
	for i := range count {
		numbers = append(numbers, first+i)
	}
	return numbers
}

func TestWeights(t *testing.T) {
	start := func(w *world) {
		w.weights = endlessWeights{w}
		w.set("a", 1, 2)
		w.set("b", 3)
		w.start()
	}
	play(t, map[string]func(*world){
		"they hold a change up by one write at most": func(w *world) {
			start(w)
			for i := range 50 {
				w.pass(3*writeTime + time.Duration(i)*7*ms)
				w.set("b", 3, 4+i)
				w.pass(2*writeTime + 2*ms)
				if got := w.kernel[nameOf("b")].Ports[0].Cluster; !model.Contains(got, endpoint(4+i)) {
					w.Fatalf("change %d is not in the kernel after two writes", i)
				}
			}
		},
		"they do not wait for a change that waits for its period": func(w *world) {
			w.minSyncPeriod = 10 * time.Second
			start(w)
			for i := range 50 {
				w.set("b", span(3, 1+i)...) // A removal would not wait.
				w.pass(2 * time.Second)
			}
			if n := w.reweighs(); n < 80 {
				w.Errorf("%d writes of weights in 100 s, want about 100", n)
			}
		},
		"they get a tenth of the time, however many changes come": func(w *world) {
			start(w)
			for i := range 2000 {
				w.set("b", 3+i%50)
				w.pass(50 * ms)
			}
			if n := w.reweighs(); n < 80 || n > 105 {
				w.Errorf("%d writes of weights in 100 s, want about 100", n)
			}
		},
	})
}
