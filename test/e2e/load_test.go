package e2e

import (
	"fmt"
	"sync"
	"time"

	"github.com/sluice/sluice/test/lab"
)

// burst makes many requests as fast as several clients can, sharing them out
// among the target's families and protocols.
func burst(from *lab.Namespace, to target, count int) []lab.Result {
	const clients = 8
	requests, results := to.requests(), make([]lab.Result, count)
	var group sync.WaitGroup
	for client := range clients {
		group.Go(func() {
			for i := client; i < count; i += clients {
				results[i] = from.Ask(requests[i%len(requests)])
				if results[i].Outcome == lab.Lost {
					return // Waiting for thousands more would take hours.
				}
			}
		})
	}
	group.Wait()
	return results
}

func tally(results []lab.Result) (t lab.Tally) {
	for _, result := range results {
		t.Add(result)
	}
	return t
}

// openFlows opens a served flow for each of a target's requests.
func (w *world) openFlows(from *lab.Namespace, to target) []*lab.Flow {
	w.Helper()
	var flows []*lab.Flow
	for _, request := range to.requests() {
		flow, result := from.Open(request)
		w.Cleanup(flow.Close)
		w.must(result.Err)
		flows = append(flows, flow)
	}
	return flows
}

// A load is traffic that runs while a scenario changes things, by its description.
type load struct {
	w       *world
	streams map[string]*lab.Traffic
	// yields makes each stream rest in proportion to its last request's time, so that it starves no proxy.
	yields bool
}

const loadPause = 10 * time.Millisecond

func (w *world) newLoad() load { return load{w: w, streams: map[string]*lab.Traffic{}} }

func (l load) add(name string, ask func() lab.Result) {
	pause := loadPause
	if inGuest {
		pause = guestPause
	}
	l.streams[name] = lab.StartTraffic(pause, func() lab.Result {
		start := time.Now()
		result := ask()
		if l.yields {
			time.Sleep(min(20*time.Since(start), 3*time.Second))
		}
		return result
	})
	l.w.Cleanup(func() { l.streams[name].Stop() })
}

// connect keeps making new connections.
func (l load) connect(from *lab.Namespace, to target) {
	for _, request := range to.requests() {
		l.add(fmt.Sprintf("%s to %s", from.Name, request), func() lab.Result { return from.Ask(request) })
	}
}

// converse keeps using established flows, which count as Failed if they move.
func (l load) converse(from *lab.Namespace, to target) {
	l.w.Helper()
	for i, flow := range l.w.openFlows(from, to) {
		first := flow.Ask()
		l.add(fmt.Sprintf("flow %d of %s to %v", i, from.Name, to.ips), func() lab.Result {
			result := flow.Ask()
			if result.Outcome == lab.Served && result.Backend != first.Backend {
				result.Outcome = lab.Failed
				result.Err = fmt.Errorf("moved from %s to %s", first.Backend, result.Backend)
			}
			return result
		})
	}
}

// run waits until every stream has made some more requests.
func (l load) run() {
	l.w.Helper()
	goals := map[string]int{}
	for name, stream := range l.streams {
		goals[name] = stream.Tally().Total + 10
	}
	for name, stream := range l.streams {
		l.w.eventually(func() error {
			if got := stream.Tally(); got.Total < goals[name] {
				return fmt.Errorf("%s is stuck at %v", name, got.Outcomes)
			}
			return nil
		})
	}
}

// expectOnly ends the load and asserts what all its requests met.
func (l load) expectOnly(outcomes ...lab.Outcome) {
	l.w.Helper()
	l.run()
	for name, stream := range l.streams {
		if err := stream.Stop().Only(outcomes...); err != nil {
			l.w.Errorf("%s: %v", name, err)
		}
	}
}
