// Package dataplane is the interface between the sync loop and the mechanisms
// that put a plan into the kernel. The loop knows no rule and no backend; a data
// plane knows no API server and no socket.
package dataplane

import (
	"context"
	"io"
	"iter"
	"net/netip"
	"time"

	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/plan"
	"github.com/sluice/sluice/pkg/report"
)

// Driver is one mechanism, for both IP families. Making one touches no kernel.
type Driver interface {
	// Name is "iptables" or "nftables".
	Name() string
	// Backend is "nft" or "legacy" for iptables, and "nftables" for nftables.
	Backend() string
	// Open checks that the kernel can carry a family. It changes no rule.
	Open(ctx context.Context, config Config) (Plane, error)
	// Preview renders a plan for an empty kernel that has every feature. It
	// needs no privileges.
	Preview(p *plan.Plan) Preview
}

// Config is what a Plane is opened with.
type Config struct {
	// Policy has the fields that come from the settings, and never change: all but Pods and NodeIP.
	Policy plan.Policy
	// SyncPeriod is the least time between full comparisons with the kernel.
	SyncPeriod time.Duration
	// MinSyncPeriod is the least gap between writes. Repairs, and writes that
	// take an endpoint out, do not wait for it.
	MinSyncPeriod time.Duration
	// Queue is where the Plane takes its work from.
	Queue Queue
	// OnLock is called while a write waits for a lock, with the time until the
	// next call, and with nil once the wait is over.
	OnLock func(wait *report.Lock, next time.Duration)
}

// Plane keeps one IP family's rules in the kernel. Only that family's loop calls it.
type Plane interface {
	// Features says what Open found.
	Features() Features
	// Adopt reads the rules that an earlier proxy left, before the first Write.
	Adopt(ctx context.Context) (Adopted, error)
	// Due says when Write should be called next, or false if there is no work.
	Due(now time.Time) (time.Time, bool)
	// Write makes at most one change to the kernel. It takes work from the Queue
	// only once it may write, so that a write always has the newest state.
	Write(ctx context.Context) Result
	// Check is called about once a second, and must be quick. It returns what
	// other programs have done to the rules, each as a short phrase such as "the
	// nat table was flushed"; the next Write repairs that. suspicious says that
	// a packet got past the rules, and asks for a closer look.
	Check(ctx context.Context, suspicious bool) ([]string, error)
	// Findings receives when Check has news that should not wait a second. It may be nil.
	Findings() <-chan struct{}
	// Close frees what Open took. The rules stay.
	Close()
}

// RewrittenByKubeProxy is a phrase of its own from Check, if the rules that it
// found in place of the Plane's are kube-proxy's.
const RewrittenByKubeProxy = "kube-proxy wrote its own rules"

// Features is what a kernel can do for a Plane.
type Features struct {
	Degraded []report.Degradation
	// Accounting says that the rules count packets in kube-proxy's nfacct objects.
	Accounting bool
}

// Adopted is what the kernel's rules did before the first write.
type Adopted struct {
	// Endpoints has each frontend that is forwarded, with its endpoints, sorted.
	Endpoints map[plan.Frontend][]netip.AddrPort
	Rules     int
}

// Of returns where the rules sent each of a Service's ports, sorted.
func (a Adopted) Of(r *model.Resolved) map[model.ServicePort][]netip.AddrPort {
	ports := map[model.ServicePort][]netip.AddrPort{}
	for frontend, claim := range plan.Claims(r) {
		if endpoints := a.Endpoints[frontend]; len(endpoints) > 0 {
			ports[claim.Port.ServicePort] = model.Union(ports[claim.Port.ServicePort], endpoints)
		}
	}
	return ports
}

// Served returns a Service with only the endpoints that the rules sent it to, or
// nil if they did not serve it.
func (a Adopted) Served(r *model.Resolved) *model.Resolved {
	ports := a.Of(r)
	if len(ports) == 0 {
		return nil
	}
	return r.Restrict(func(port model.ServicePort, e netip.AddrPort) bool { return model.Contains(ports[port], e) })
}

// Queue has the changes that wait for a Plane.
type Queue interface {
	// Backlog says what waits.
	Backlog() Backlog
	// Peek returns the Services that changed since the last Peek or Take. They
	// stay in the queue.
	Peek() []Service
	// Take empties the queue. What it returns counts as pending until the next Commit.
	Take() Change
	// Current returns a Service as it is wanted now, queued or not, or nil.
	Current(name model.Name) *model.Resolved
	// Leaving names the frontends whose rules the write under way removes.
	Leaving(frontends []plan.Frontend)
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

// Change is the work of one write.
type Change struct {
	Node     plan.Node
	Services []Service
	// Full says that Services has every Service, as it does in the first Change.
	Full bool
}

// The kinds of write.
const (
	Rewrite  = "rewrite"  // brings Services up to date, or repairs
	Withdraw = "withdraw" // only takes endpoints out
	Collect  = "collect"  // deletes what is no longer used
)

// Result is one call of Write. The zero Result says that it changed nothing.
type Result struct {
	Kind string
	Full bool // it covered every Service
	// Transactions counts those sent to the kernel, and TooLong those that had to be split.
	Transactions, TooLong int
	// Written counts the rules and elements that were added or deleted, by table.
	Written                           map[string]int
	Duration, CPU, LockWait, LockHold time.Duration

	// Failure is set if the write failed, and Commit if the kernel now has all
	// that was taken from the Queue, apart from Services that are set aside.
	Failure *Failure
	Commit  *Commit
}

// Failure is a write that the Plane will try again.
type Failure struct {
	Err error
	// Cause is lock, rejected, too_long, timeout or system.
	Cause   string
	RetryAt time.Time
}

// Commit is what the kernel does after a write. Nothing in it changes afterwards.
type Commit struct {
	Plan  *plan.Plan // a snapshot
	Rules Rules
	// Size counts the Plane's rules and elements, by table.
	Size map[string]int
	// Touched has the frontends that may have come, gone or changed since the last Commit.
	Touched []plan.Frontend
	// Vanished has the frontends that the kernel had and no Commit had, with their endpoints.
	Vanished map[plan.Frontend][]netip.AddrPort
	// Rescan says that any flow may be stale, as after a repair.
	Rescan bool
	// Quarantined has the Services whose rules the kernel rejects, sorted.
	Quarantined []report.Quarantine
	// SetAside has the Services whose changes wait while the Plane looks for a rejected one.
	SetAside []model.Name
}

// Rules shows the rules of one plan. It is safe for concurrent use.
type Rules interface {
	// Path lists the rules that a connection meets.
	Path(conn plan.Connection) (Path, error)
	// Chain looks a chain up by name.
	Chain(name string) (Chain, bool)
	// ChainNames yields the name of every chain.
	ChainNames() iter.Seq[string]
}

// Path is a connection's way through the rules.
type Path struct {
	Rules []report.Rule
	// Shares, if not nil, gives each endpoint's part of such connections. It is
	// for rules that do not spread evenly over the verdict's endpoints.
	Shares map[netip.AddrPort]float64
	// NoAffinity says that the kernel cannot keep a client on its endpoint.
	NoAffinity bool
	// Stop is Reject or Drop if a rule does that. It matters for a connection that
	// the plan ignores: iptables stops those to an empty NodePort on any address.
	Stop plan.Action
}

// Chain is one Service port's chain, or else one that all share.
type Chain struct {
	Service model.Name // empty for a shared chain
	Port    model.ServicePort
	Rules   []report.Rule // of a shared chain
}

// Preview is rules that are in no kernel.
type Preview interface {
	Rules
	// Render writes them as input for the mechanism's own tool.
	Render(w io.Writer) error
}

// Total adds up a count by table.
func Total(byTable map[string]int) (total int) {
	for _, n := range byTable {
		total += n
	}
	return total
}
