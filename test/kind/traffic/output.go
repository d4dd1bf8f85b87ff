package main

import (
	"bytes"
	"fmt"
	"os"
	"sync"
	"time"
)

// gatherTime is how long an answer's line may wait for others.
const gatherTime = 250 * time.Millisecond

// output prints lines in batches. Each write passes the container runtime, the kubelet,
// the API server and kubectl, which costs far more than the request that it tells of.
type output struct {
	mu      sync.Mutex
	pending bytes.Buffer
}

func (o *output) answered(target, answer string) { o.add(target, "ok", answer) }

// lost prints at once, so that the reader can tell the time.
func (o *output) lost(target string, reason error) {
	o.add(target, "lost", reason.Error())
	o.flush()
}

func (o *output) add(target, outcome, detail string) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.pending.Len() == 0 {
		time.AfterFunc(gatherTime, o.flush)
	}
	fmt.Fprintln(&o.pending, target, outcome, detail)
}

func (o *output) flush() {
	o.mu.Lock()
	defer o.mu.Unlock()
	_, _ = o.pending.WriteTo(os.Stdout) // The reader notices a failure.
}
