package effects

import (
	"cmp"
	"context"
	"net/netip"
	"time"

	"k8s.io/klog/v2"

	"github.com/sluice/sluice/internal/budget"
	"github.com/sluice/sluice/internal/host/localroute"
	"github.com/sluice/sluice/internal/plan"
	"github.com/sluice/sluice/pkg/ipfamily"
)

const (
	// routeLease outlasts a restart or an upgrade, and bounds what a rollback leaves.
	routeLease   = 15 * time.Minute
	renewalAfter = routeLease / 3
	maxAuditRest = 30 * time.Second
)

// comparisons is the share of the time for comparing the kernel's routes.
var comparisons = &budget.Budget{Share: 0.005, MaxRest: maxAuditRest}

// localAddresses keeps one family's guarded addresses local to the node. An address
// gets its route only after its guard, or the node's listeners would answer on it.
type localAddresses struct {
	family ipfamily.Family
	table  *localroute.Table // nil until it is open
	// wanted is nil before the first commit. The routes of an earlier run are then kept.
	wanted map[netip.Addr]bool
	source netip.Addr

	renewAt, auditAt time.Time
	failing          bool
}

func (l *localAddresses) close() {
	if l.table != nil {
		l.table.Close()
	}
}

// follow changes the routes of the addresses that a commit has touched.
func (l *localAddresses) follow(ctx context.Context, p *plan.Plan, touched []plan.Frontend) {
	source := localroute.Source(p.Node.Addresses, p.Node.NodeIP)
	anew := l.wanted == nil || source != l.source
	if l.wanted == nil {
		l.wanted = map[netip.Addr]bool{}
	}
	l.source = source
	for _, f := range touched {
		l.want(f.Addr, p.Guarded(f.Addr), !anew)
	}
	if anew {
		l.auditAt = time.Time{}
	}
	l.maintain(ctx)
}

// leave takes the route of each address that is about to lose all its frontends, and so its guard.
func (l *localAddresses) leave(p *plan.Plan, frontends []plan.Frontend) {
	leaving := map[netip.Addr]int{}
	for _, f := range frontends {
		if _, served := p.Winner(f); served && l.wanted[f.Addr] {
			leaving[f.Addr]++
		}
	}
	for addr, count := range leaving {
		for range p.FrontendsAt(addr) {
			count--
		}
		l.want(addr, count < 0, true)
	}
}

// want notes whether an address should be local, and may change its route at once.
// What fails is left to an audit.
func (l *localAddresses) want(addr netip.Addr, local, now bool) {
	if l.wanted[addr] == local {
		return
	}
	if local {
		l.wanted[addr] = true
	} else {
		delete(l.wanted, addr)
	}
	leased := time.Now().Before(l.renewAt)
	if now && (!leased || l.write(addr) != nil) {
		l.auditAt = time.Time{}
	}
}

func (l *localAddresses) write(addr netip.Addr) error {
	if l.wanted[addr] {
		return l.table.Set(addr, l.source)
	}
	return l.table.Delete(addr)
}

// maintain renews and repairs the routes, when that is due.
func (l *localAddresses) maintain(ctx context.Context) {
	start := time.Now()
	if start.Before(l.auditAt) {
		return
	}
	err := l.audit()
	if err != nil && !l.failing {
		klog.FromContext(ctx).Error(err, "Cannot make the addresses of Services local to the node; retrying")
	}
	l.failing, l.auditAt = err != nil, time.Now().Add(comparisons.Rest(time.Since(start)))
}

func (l *localAddresses) audit() (err error) {
	if l.table == nil {
		l.table, err = localroute.Open(l.family, localroute.Leased)
		if err != nil {
			return err
		}
	}
	routes, err := l.table.List()
	if err != nil {
		return err
	}
	var wrong []netip.Addr
	for addr := range l.wanted {
		if source, found := routes[addr]; !found || source != l.source {
			wrong = append(wrong, addr)
			delete(routes, addr)
		}
	}
	for addr := range routes {
		if l.wanted != nil && !l.wanted[addr] {
			wrong = append(wrong, addr)
			delete(routes, addr)
		}
	}
	// Missing routes may have gone with their lease.
	if due := time.Now().After(l.renewAt); len(wrong) > 0 || due && len(routes) > 0 {
		err = l.renew(routes, due)
	}
	if l.renewAt.IsZero() {
		return err
	}
	for _, addr := range wrong {
		err = cmp.Or(l.write(addr), err)
	}
	return err
}

// renew leaves renewAt zero if there is no lease for new routes.
func (l *localAddresses) renew(routes map[netip.Addr]netip.Addr, due bool) error {
	setAgain, err := l.table.Renew(routeLease)
	if err != nil {
		l.renewAt = time.Time{}
	}
	if err != nil || !due {
		return err
	}
	l.renewAt = time.Now().Add(renewalAfter)
	if setAgain {
		for addr, source := range routes {
			err = cmp.Or(l.table.Set(addr, source), err)
		}
	}
	return err
}
