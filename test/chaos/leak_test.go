package chaos

import (
	"errors"
	"fmt"
	"net/http"
	"time"

	"github.com/sluice/sluice/test/lab"
)

const (
	// maxGeneration is how many short-lived Services may exist at once. Maps
	// keep room for a few times that many, which must fit in heapSlack.
	maxGeneration = 100
	// heapSlack covers buffers and the runtime's own caches. Over 20,000 Services
	// it is 52 bytes each, less than a forgotten name in a map.
	heapSlack = 1 << 20
)

// usage is what a proxy must not accumulate.
type usage struct {
	heapBytes, descriptors, goroutines, series int
}

func (n *node) usage() (usage, error) {
	// The second collection frees what the first moved out of sync.Pools.
	for range 2 {
		if err := n.ExpectStatus(lab.MetricsURL+"/debug/pprof/heap?gc=1", http.StatusOK); err != nil {
			return usage{}, err
		}
	}
	metrics, err := n.proxy().Metrics()
	if err != nil {
		return usage{}, err
	}
	u := usage{heapBytes: int(metrics.Sum("go_gc_heap_live_bytes")), goroutines: int(metrics.Sum("go_goroutines"))}
	if u.heapBytes == 0 || u.goroutines == 0 {
		return u, errors.New("/metrics lacks the Go runtime's figures")
	}
	for _, family := range metrics {
		u.series += len(family.GetMetric())
	}
	u.descriptors, err = n.proxy().Descriptors()
	return u, err
}

func (u usage) exceeds(base usage) bool {
	return u.heapBytes > base.heapBytes+heapSlack || u.descriptors > base.descriptors || u.goroutines > base.goroutines || u.series > base.series
}

// expectNoLeak compares the same two processes before and after many Services
// have come and gone. A first generation precedes the baseline, so that what is
// allocated once, on first use, is part of it.
func (w *world) expectNoLeak(services int) {
	generation := min(services/2+1, maxGeneration)
	w.liveAndDie(0, generation)
	before := map[*node]usage{}
	for _, n := range w.nodes {
		var err error
		before[n], err = n.usage()
		w.must(err)
	}
	for first := 0; first < services; first += generation {
		w.liveAndDie(generation+first, generation+min(first+generation, services))
		if first > 0 && first%1000 == 0 {
			w.t.Logf("%s %d short-lived Services have come and gone", stamp(time.Now()), first)
		}
	}
	for _, n := range w.nodes {
		var after usage
		err := lab.Eventually(w.t.Context(), patience, func() (err error) {
			if after, err = n.usage(); err == nil && after.exceeds(before[n]) {
				return fmt.Errorf("%s leaks: it began with %+v and has %+v", n.Name, before[n], after)
			}
			return err
		})
		if err != nil {
			w.t.Error(err)
			w.keepHeapProfile(n)
			continue
		}
		w.t.Logf("%s began with %+v and has %+v after %d Services", n.Name, before[n], after, services)
	}
}

func (w *world) keepHeapProfile(n *node) {
	profile, err := n.Get(lab.MetricsURL + "/debug/pprof/heap")
	w.must(err)
	w.t.Logf("the heap profile of %s is %s", n.Name, w.keep(n.Name+"-*.pprof", profile.Body))
}
