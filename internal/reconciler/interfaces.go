package reconciler

import (
	"net/netip"
	"time"

	"github.com/sluice/sluice/internal/dataplane"
	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/plan"
	"github.com/sluice/sluice/pkg/report"
)

// Queue has the changes that wait to be written.
type Queue interface {
	// Changed receives when the Backlog may have grown.
	Changed() <-chan struct{}
	Backlog() Backlog
	// Peek returns the Services that changed since the last Peek or Take. They
	// stay in the queue.
	Peek() []Service
	// Take empties the queue.
	Take() Batch
	// Current returns a Service as it is wanted now, queued or not, or nil.
	Current(name model.Name) *model.Resolved
}

// Backlog says what is in a Queue. It is empty until the first complete lists.
type Backlog struct {
	Services bool // some Services have changed
	Unseen   bool // and Peek has not returned them all
	Node     bool // the node's configuration may have changed
}

// Empty reports whether Take would return nothing new.
func (b Backlog) Empty() bool { return !b.Services && !b.Node }

// Service is a Service as it is wanted. Resolved is nil if it is gone.
type Service struct {
	Name     model.Name
	Resolved *model.Resolved
}

// Batch is all that was in a Queue.
type Batch struct {
	Node     plan.Node
	Services []Service
	// Full says that Services has every Service, as it does in the first Batch.
	Full bool
}

// Observer is told what a Reconciler does. Its methods must not block.
type Observer interface {
	// Adopted comes once, before the Queue is first read.
	Adopted(dataplane.Adopted)
	// Checked follows each look for other programs' changes, about once a second.
	Checked()
	// Drifted says what other programs have done to the rules. The next write repairs it.
	Drifted(drift []string)
	// Waiting names the holder of the lock, with the time until the next call.
	// lock is nil once the wait is over.
	Waiting(lock *report.Lock, next time.Duration)
	// Leaving names frontends whose rules the next write removes. That write is put
	// off until the channel is closed, but only briefly. It is nil if nothing need wait.
	Leaving(frontends []plan.Frontend) <-chan struct{}
	// Writing announces a write of changes. over is called after Wrote.
	Writing() (over func())
	// Wrote follows each attempt to write.
	Wrote(Result)
}

// Kind is the kind of a write, as the metrics label it.
type Kind string

// The kinds of write.
const (
	Rewrite  Kind = "rewrite"  // brings Services up to date, or repairs
	Withdraw Kind = "withdraw" // only takes endpoints out
	Reweigh  Kind = "reweigh"  // only changes weights
	Collect  Kind = "collect"  // deletes what is no longer used
)

// Result is one attempt to write.
type Result struct {
	dataplane.Cost
	Kind     Kind
	Full     bool      // it covered every Service
	Began    time.Time // once it had the lock
	LockWait time.Duration
	// Pause is how long the weights of a Reweigh stay at least.
	Pause time.Duration

	// Failure is set if the write failed, and Commit if the kernel now has all
	// that was taken from the Queue, apart from Services that are set aside.
	Failure *Failure
	Commit  *Commit
}

// Failure is a write that will be tried again.
type Failure struct {
	Err     error
	Backoff time.Duration // the current step
	RetryAt time.Time
}

// Commit is what the kernel does after a write. Nothing in it changes afterwards.
type Commit struct {
	dataplane.Applied
	Plan *plan.Plan // a snapshot
	// Services has those that may have come, gone or changed since the last Commit.
	Services map[model.Name]bool
	// Touched has the frontends that may have come, gone or changed since the last Commit.
	Touched []plan.Frontend
	// Vanished has the frontends that the kernel had and no Commit had, with their endpoints.
	Vanished map[plan.Frontend][]netip.AddrPort
	// Rescan says that any flow may be stale, as after a repair.
	Rescan bool
	// Quarantined has the Services whose rules the kernel rejects, sorted.
	Quarantined []report.Quarantine
	// SetAside has the Services whose changes wait during the search for a rejected one.
	SetAside []model.Name
}
