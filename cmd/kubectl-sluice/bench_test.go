package main

import (
	"errors"
	"fmt"
	"net/http"
	"sync/atomic"
	"testing"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
)

// BenchmarkFleet asks 5,000 simulated nodes, each a server of its own, through
// the real API server.
func BenchmarkFleet(b *testing.B) {
	const size, quiet = 5000, 50
	w := newWorld(b)
	_, heard := w.service(nil, "a")
	proxies := make([]*proxy, size)
	var hush atomic.Bool
	var group errgroup.Group
	group.SetLimit(32)
	for i := range proxies {
		proxies[i] = newProxy(heard)
		handler := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if hush.Load() && i%(size/quiet) == 0 {
				silent(w, r)
			} else {
				proxies[i].ServeHTTP(w, r)
			}
		})
		name := fmt.Sprint("n", i)
		group.Go(func() error {
			return errors.Join(w.createNode(name, corev1.ConditionTrue), w.createPod(name, name, handler))
		})
	}
	w.must(group.Wait())

	measure := func(name, line string, code int, phrase string) {
		b.Run(name, func(b *testing.B) {
			for b.Loop() {
				if err := w.run(line).is(code, phrase); err != nil {
					b.Fatal(err)
				}
			}
		})
	}
	measure("nodes", "nodes -l world=@", 0, "5,000 on sluice v1.2.3: all healthy")
	measure("wait", waitForWeb, 0, "5,000 of 5,000 nodes")
	hush.Store(true)
	measure("nodes with 50 silent", "nodes -l world=@", 1, "4,950 on sluice v1.2.3: 50 in trouble")
}
