// Package dataplane is the interface between the reconciler and the mechanisms
// that put a plan into the kernel. The reconciler knows no rule and no backend; a
// data plane knows no API server, no socket and no schedule.
package dataplane

import (
	"context"
	"io"
	"iter"
	"net/netip"
	"time"

	"github.com/sluice/sluice/internal/budget"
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
	// Open checks that the kernel can carry a family. It changes no rule. policy
	// has the fields that come from the settings, and never change.
	Open(ctx context.Context, policy plan.Policy) (Plane, error)
	// Preview renders a plan for an empty kernel that has every feature. It
	// needs no privileges.
	Preview(p *plan.Plan) Preview
}

// Plane puts one IP family's plans into the kernel. It does what it is told and
// calls nobody: when to write, and what to do about a failure, is for package
// reconciler to decide. It is not safe for concurrent use.
type Plane interface {
	// Features says what Open found.
	Features() Features
	// Read returns what the kernel's rules do: at the start all that an earlier
	// proxy left, and after a failed Apply at least what that may have written.
	Read(ctx context.Context) (Adopted, error)

	// Lock waits until the Plane may write. If another program keeps it from that
	// for longer than patience, it returns a *Busy. Apply, Try and Collect come
	// between Lock and Unlock, which says what they cost.
	Lock(ctx context.Context, patience time.Duration) error
	Unlock() Cost
	// Apply makes the kernel follow a plan, and repairs what Check has found.
	// After an error any part of it may have been written.
	Apply(ctx context.Context, change Change) (Applied, error)
	// Try asks the kernel whether it would take these Services' rules, and changes
	// what happens to no packet. Without Services it tries rules that are surely right.
	Try(ctx context.Context, node plan.Node, services []*model.Resolved) error
	// Collect deletes some of what is no longer used.
	Collect(ctx context.Context) error
	// GarbageAt says from when on Collect has work, or false if it has none.
	GarbageAt() (time.Time, bool)
	// Withdrawn returns a Service less the endpoints that it lacks in next, if a
	// withdrawal can take those out, and otherwise nil. See Features.CheapDeletes.
	Withdrawn(name model.Name, next *model.Resolved) *model.Resolved

	// Check looks for a flush, and must be quick. With compare it instead begins a
	// full comparison with the kernel, or carries that on for a moment.
	Check(ctx context.Context, compare bool) (Findings, error)
	// Ready receives when Check should be called again without waiting a second.
	Ready() <-chan struct{}
	// Close frees what Open took. The rules stay.
	Close()
}

// Findings is what a Plane knows of other programs' changes to its rules.
type Findings struct {
	// Drift is what was found since the last Check, each as a short phrase such as
	// "the nat table was flushed".
	Drift []string
	// An edit that only a full comparison can find may be possible, or even likely.
	Possible, Likely bool
	// Comparing says that one is under way, and Cost is the CPU time of the last.
	Comparing bool
	Cost      time.Duration
}

// RewrittenByKubeProxy is a phrase of its own in Drift, if the rules that it
// found in place of the Plane's are kube-proxy's.
const RewrittenByKubeProxy = "kube-proxy wrote its own rules"

// Features is what a kernel can do for a Plane.
type Features struct {
	Degraded []report.Degradation
	// Accounting says that the rules count packets in kube-proxy's nfacct objects.
	Accounting bool
	// AffinityByHash says that Services must come with model.SourceHash in place of their affinity.
	AffinityByHash bool
	// Writes is the share of the time that writes may take. Both families may have the same.
	Writes *budget.Budget
	// CheapDeletes says that a write which only deletes costs far less than any other.
	CheapDeletes bool
	// CheapChanges says that a write costs by what it changes, and not by the size of the table.
	CheapChanges bool
	// KeepsCount, if not nil, reports whether round-robin's count runs on through a change of a port.
	KeepsCount func(before, after *model.Port) bool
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

// Change is a plan, with what may differ from the last one that was applied.
type Change struct {
	Plan      *plan.Plan // a snapshot
	Services  map[model.Name]bool
	Frontends map[plan.Frontend]bool
	// Withdrawal says that the Services are as Withdrawn returned them. Their
	// spread is then uneven until they are in another Change.
	Withdrawal bool
}

// Applied is what the kernel has after a Change. Nothing in it changes afterwards.
type Applied struct {
	Rules Rules
	// Size counts the Plane's rules and elements, by table.
	Size map[string]int
}

// Cost is what a Plane did between Lock and Unlock.
type Cost struct {
	// Transactions counts those sent to the kernel, and TooLong those that had to be split.
	Transactions, TooLong int
	// Written counts the rules and elements that were added or deleted, by table.
	Written                 map[string]int
	Duration, CPU, LockHold time.Duration
	// Charge is what counts against Features.Writes.
	Charge time.Duration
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
