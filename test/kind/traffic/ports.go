package main

import (
	"sync"
	"time"
)

// The ports lie below the NodePorts and the ephemeral range. A round takes
// 80 s, and conntrack forgets a UDP exchange after 30 s.
const (
	firstPort = 10000
	portCount = 20000
	portEvery = 4 * time.Millisecond
)

// freshPorts makes each UDP request a new flow. The kernel's random choice
// soon repeats a port, and that request would follow the old conntrack entry,
// which a proxy keeps until it hears that the pod has stopped serving. The
// ports follow the clock, so that they also differ from an earlier process's.
type freshPorts struct {
	mu   sync.Mutex
	last int64
}

func (p *freshPorts) next() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.last = max(p.last+1, time.Now().UnixNano()/int64(portEvery))
	return firstPort + int(p.last%portCount)
}
