package proxier

import (
	"context"
	"net/netip"
	"sync"
	"time"

	"k8s.io/klog/v2"

	"github.com/sluice/sluice/internal/dataplane/iptables/rules"
	"github.com/sluice/sluice/internal/host"
	"github.com/sluice/sluice/internal/host/sysctl"
	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/pkg/iptrestore"
	"github.com/sluice/sluice/pkg/report"
)

// family is the proxy for one IP family. Its loop owns all that is not said to
// be guarded.
type family struct {
	proxier *Proxier
	name    iptrestore.Family
	label   string
	ipv6    bool
	primary bool
	wake    chan struct{} // there is work in the queue
	hit     chan struct{} // traffic reached a held port

	// Guarded by Proxier.mu.
	queue  queue
	shared shared

	// rendering is held to change these two, and by others to read them.
	rendering sync.RWMutex
	rules     *rules.Ruleset // nil before the first write
	around    surroundings

	base        rules.Options
	addresses   []netip.Addr
	writer      *iptrestore.Writer
	effects     *effects
	staged      staged
	pace        pace
	littered    time.Time // since when there are chains to collect
	drift       driftState
	quarantined map[model.Name]*quarantine
	conflicts   map[rules.Frontend]report.Conflict
}

// shared is what the loop tells other goroutines.
type shared struct {
	unavailable string
	accounting  bool
	degraded    []report.Degradation
	synced      bool
	lastSync    time.Time
	counts      rules.Counts
	ruleCount   int
	lastWrite   *report.Write
	backoff     *report.Backoff
	lock        *report.Lock
	quarantined []report.Quarantine
	conflicts   []report.Conflict
}

func newFamily(p *Proxier, name iptrestore.Family) *family {
	ipv6 := name == iptrestore.IPv6
	return &family{
		proxier: p, name: name, label: string(name), ipv6: ipv6, primary: ipv6 == p.settings.BindAddress.Is6(),
		wake: make(chan struct{}, 1), hit: make(chan struct{}, 1),
		queue: queue{names: map[model.Name]bool{}}, staged: newStaged(),
		quarantined: map[model.Name]*quarantine{},
	}
}

// share changes the shared part under the lock.
func (f *family) share(change func(*shared)) {
	f.proxier.mu.Lock()
	defer f.proxier.mu.Unlock()
	change(&f.shared)
}

// open finds out what the kernel can do in this family, and makes the writer.
func (f *family) open(ctx context.Context) error {
	s := f.proxier.settings
	if f.ipv6 {
		if err := host.CheckIPv6(); err != nil {
			return err
		}
	}
	kernel, err := iptrestore.Open(ctx, s.Backend, f.name)
	if err != nil {
		return err
	}
	base := s.baseOptions(f.name)
	lacks, degraded, err := host.Features(ctx, kernel)
	if err != nil {
		return err
	}
	lacks.Mangle = kernel.Supports(ctx, rules.Mangle) != nil // It would hold only an empty canary chain.
	base.Lacks, base.Accounting = lacks, host.StartAccounting(ctx, kernel)
	if f.addresses, err = host.Addresses(f.name); err != nil {
		return err
	}
	if liberal, err := sysctl.Host.Get(sysctl.TCPBeLiberal); err == nil && liberal != 0 {
		base.DropInvalid = false
	}
	f.base = base
	f.writer, err = iptrestore.NewWriter(kernel, iptrestore.Config{
		Owned: rules.Owned(base), Jumps: rules.Jumps(base), Lock: f.proxier.lock, ComparePeriod: s.SyncPeriod,
		OnBusy: f.lockBusy, Pending: f.pending,
	})
	if err != nil {
		return err
	}
	logger := klog.FromContext(ctx).WithValues("family", f.label)
	logger.Info("Using iptables", "backend", s.Backend, "version", kernel.Version())
	for _, d := range degraded {
		logger.Error(nil, "The kernel lacks an iptables extension", "extension", d.Feature, "consequence", d.Consequence)
	}
	f.initMetrics()
	f.share(func(s *shared) {
		if s.unavailable != "" && f.queue.review {
			f.queue.waiting.since = time.Now() // Nothing was late while it could not be served.
		}
		s.unavailable, s.degraded, s.accounting = "", degraded, base.Accounting
	})
	return nil
}

// awaitOpen retries open, since a module may be loaded or IPv6 enabled later.
// Until then the family counts as one that the node does not have.
func (f *family) awaitOpen(ctx context.Context) bool {
	for pause, said := time.Second, ""; f.writer == nil; pause = min(2*pause, 5*time.Minute) {
		err := f.open(ctx)
		if err == nil {
			break
		}
		f.share(func(s *shared) { s.unavailable = err.Error() })
		if err.Error() != said && ctx.Err() == nil {
			klog.FromContext(ctx).Info("Not serving this IP family", "family", f.label, "reason", err.Error())
		}
		said = err.Error()
		select {
		case <-ctx.Done():
			return false
		case <-time.After(pause):
		}
	}
	return true
}
