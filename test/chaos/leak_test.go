package chaos

import (
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/sluice/sluice/test/lab"
)

const (
	// maxGeneration is how many short-lived Services may exist at once.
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
	heap, err := n.liveHeap()
	if err != nil {
		return usage{}, err
	}
	metrics, err := n.proxy().Metrics()
	if err != nil {
		return usage{}, err
	}
	u := usage{heapBytes: heap, goroutines: int(metrics.Sum("go_goroutines"))}
	if u.goroutines == 0 {
		return u, errors.New("/metrics lacks the Go runtime's figures")
	}
	for name, family := range metrics {
		// Those are by method and status. An event's first success can come a minute after an outage.
		if !strings.HasPrefix(name, "rest_client_") {
			u.series += len(family.GetMetric())
		}
	}
	u.descriptors, err = n.proxy().Descriptors()
	return u, err
}

var heapAlloc = regexp.MustCompile(`(?m)^# HeapAlloc = (\d+)$`)

// liveHeap reads the figure that pprof takes right after its collection. The
// one in /metrics would include the buffers of the request itself.
func (n *node) liveHeap() (int, error) {
	var found []string
	for range 2 { // The second collection frees what the first moved out of sync.Pools.
		profile, err := n.Get(lab.MetricsURL + "/debug/pprof/heap?gc=1&debug=1")
		if err != nil {
			return 0, err
		}
		found = heapAlloc.FindStringSubmatch(profile.Body)
		if found == nil {
			return 0, errors.New("the heap profile lacks HeapAlloc")
		}
	}
	return strconv.Atoi(found[1])
}

// watchesAll fails while a watch, whose goroutines count, has not come back from an outage.
func (n *node) watchesAll() error {
	status, err := lab.Query[struct{ Source struct{ Kind, Error string } }](n.proxy(), "status")
	if err != nil {
		return err
	}
	if status.Source.Kind != "api" || status.Source.Error != "" {
		return fmt.Errorf("the source of %s is %+v", n.Name, status.Source)
	}
	return nil
}

func (u usage) exceeds(base usage) bool {
	return u.heapBytes > base.heapBytes+heapSlack || u.descriptors > base.descriptors ||
		u.goroutines > base.goroutines || u.series > base.series
}

// expectNoLeak compares the same two processes before and after many Services
// have come and gone. A first generation precedes the baseline, so that what is
// allocated once, on first use, is part of it.
func (w *world) expectNoLeak(services int) {
	generation := min(services/2+1, maxGeneration)
	w.liveAndDie(0, generation)
	before := map[*node]usage{}
	for _, n := range w.nodes {
		w.must(lab.Eventually(w.t.Context(), patience, n.watchesAll))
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
			after, err = n.usage()
			if err == nil && after.exceeds(before[n]) {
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
