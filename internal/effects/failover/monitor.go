// Package failover takes endpoints out of use that fail their clients while the API
// still calls them ready, and brings them back.
//
//	sensor -> complaint -> inquiry -> verdict -> endpoint health -> the next write
//
// A complaint alone proves nothing: the client may be denied by a network policy, or
// may have forged it. So an inquiry adds the node's own probes, and what the kernel
// has seen of other clients and of the endpoint's siblings.
package failover

import (
	"context"
	"maps"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"
	"k8s.io/klog/v2"

	"github.com/sluice/sluice/internal/budget"
	"github.com/sluice/sluice/internal/dataplane/sensor"
	"github.com/sluice/sluice/internal/host/cputime"
	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/model/liveness"
	"github.com/sluice/sluice/internal/plan"
	"github.com/sluice/sluice/internal/reconciler"
	"github.com/sluice/sluice/internal/wakeup"
	"github.com/sluice/sluice/pkg/ipfamily"
)

const (
	// The kernel is asked for complaints, and never tells of them. So no flood can make more work than this.
	pollEvery = 200 * time.Millisecond
	pollShare = 0.02
	// An inquiry sends up to nine probes. All the pods of a dead node are looked into at once.
	inquiriesPerSecond, inquiriesAtOnce = 8, 128
	// maxRemembered bounds the endpoints that are out, and each other list that clients can make grow.
	maxRemembered = 1024
)

// Config configures one IP family's Monitor.
type Config struct {
	Family ipfamily.Family
	// Objects returns the cluster's newest state.
	Objects func() model.Snapshot
	// Health gets the verdicts.
	Health *liveness.Store
}

// Monitor is failover in one IP family. Its methods are safe for concurrent use.
type Monitor struct {
	Config
	sensor   *sensor.Sensor
	hangs    *hangs
	limit    *rate.Limiter
	workers  sync.WaitGroup
	started  chan struct{}
	tried    atomic.Bool
	plan     atomic.Pointer[plan.Plan] // of the last commit
	suspects chan netip.AddrPort

	probes, ejections atomic.Uint64

	mu      sync.Mutex
	failure error                  // why the kernel has no sensor
	touched map[plan.Frontend]bool // since the sensor was last told
	// awaited has the Services that have lost an endpoint to a verdict, until that is committed.
	awaited   map[model.Name]bool
	inquiries map[sensor.Endpoint]*inquiry
	absent    map[liveness.Target]*absence
	// selective has, until some time, the endpoints that have answered some clients while others
	// complained, and hopeless the Services in which a refused client finds no better endpoint.
	selective map[sensor.Endpoint]time.Time
	hopeless  map[model.Name]time.Time
}

// New returns a Monitor that does nothing until Run and Follow were called.
func New(config Config) *Monitor {
	m := &Monitor{
		Config: config, sensor: sensor.New(config.Family), started: make(chan struct{}, 1),
		limit:    rate.NewLimiter(inquiriesPerSecond, inquiriesAtOnce),
		suspects: make(chan netip.AddrPort, inquiriesAtOnce),
		touched:  map[plan.Frontend]bool{}, awaited: map[model.Name]bool{},
		inquiries: map[sensor.Endpoint]*inquiry{}, absent: map[liveness.Target]*absence{},
		selective: map[sensor.Endpoint]time.Time{}, hopeless: map[model.Name]time.Time{},
	}
	m.hangs = newHangs(m)
	return m
}

// Tried reports whether the first attempt to set up the sensor has ended. It is true of a nil Monitor.
func (m *Monitor) Tried() bool { return m == nil || m.tried.Load() }

// Follow takes in a commit, and reports whether it has taken an endpoint out that clients wait for.
func (m *Monitor) Follow(c *reconciler.Commit) (ejects bool) {
	before := m.plan.Swap(c.Plan)
	m.hangs.follow(before, c)
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, f := range c.Touched {
		m.touch(f)
	}
	for name := range m.awaited {
		if c.Services[name] && before != nil && losesEndpoints(before.Service(name), c.Plan.Service(name)) {
			ejects = true
			delete(m.awaited, name)
		}
	}
	wakeup.Send(m.started)
	return ejects
}

func (m *Monitor) touch(f plan.Frontend) {
	if f.Protocol == model.TCP && !f.HealthCheck {
		m.touched[f] = true
	}
}

// Suspect has a TCP endpoint looked into that a scheduled probe has found silent. Its
// whole address may be dead. A nil Monitor does nothing.
func (m *Monitor) Suspect(endpoint netip.AddrPort) {
	if m == nil {
		return
	}
	select {
	case m.suspects <- endpoint:
	default: // The next probe brings it up again.
	}
}

// Run works until ctx ends, and then takes its rules out of the kernel.
func (m *Monitor) Run(ctx context.Context) {
	logger := klog.FromContext(ctx)
	defer func() {
		m.workers.Wait()
		if err := m.sensor.Close(); err != nil {
			logger.Error(err, "Cannot remove failover's tables. They stop acting on packets within three minutes")
		}
	}()
	select {
	case <-ctx.Done():
		return
	case <-m.started:
	}
	_ = sensor.Remove(m.Family) // What a killed Sluice has left. If that fails, so does the first round.
	m.workers.Go(func() { m.hangs.run(ctx) })
	share := budget.Budget{Share: pollShare, Burst: 5 * time.Second, MaxRest: 2 * time.Second}
	retry := budget.Backoff{First: time.Second, Last: 5 * time.Minute}
	for ctx.Err() == nil {
		var err error
		rest := time.Until(share.Spend(cputime.Of(func() { err = m.round(ctx) })))
		if err == nil {
			retry.Reset()
		} else if retry.Fail(); retry.Step == retry.First {
			logger.Error(err, "Failover cannot watch connections, so dead endpoints stay in use; will keep trying")
		}
		m.mu.Lock()
		m.failure = err
		m.mu.Unlock()
		m.tried.Store(true)
		budget.Sleep(ctx, max(pollEvery, rest, retry.Step))
	}
}

// round brings the sensor up to date, and takes up its complaints.
func (m *Monitor) round(ctx context.Context) error {
	m.review()
	if m.plan.Load().Counts().Services == 0 && !m.sensor.InKernel() {
		return nil // Most nodes use one family alone.
	}
	if err := m.sensor.Keep(); err != nil {
		return err
	}
	complaints, err := m.sensor.Complaints()
	for len(m.suspects) > 0 {
		endpoint := sensor.Endpoint{Protocol: model.TCP, AddrPort: <-m.suspects}
		complaints = append(complaints,
			sensor.Complaint{Endpoint: endpoint, Client: m.Family.Unspecified(), At: time.Now()})
	}
	for _, c := range complaints {
		m.hear(ctx, c)
	}
	return err
}

// review forgets what has expired, and tells the sensor for which frontends to hold refusals back.
func (m *Monitor) review() {
	m.mu.Lock()
	defer m.mu.Unlock()
	now, p := time.Now(), m.plan.Load()
	maps.DeleteFunc(m.selective, func(_ sensor.Endpoint, until time.Time) bool { return now.After(until) })
	for name, until := range m.hopeless {
		if now.After(until) {
			delete(m.hopeless, name)
			m.touchService(name)
		}
	}
	if len(m.touched) == 0 {
		return
	}
	for f := range m.touched {
		claim, served := p.Winner(f)
		m.sensor.SetRetried(f, served && hasChoice(claim) && m.hopeless[claim.Service.Name].IsZero())
	}
	m.touched = map[plan.Frontend]bool{}
}

// hasChoice reports whether a frontend's client could be sent to another endpoint.
func hasChoice(c plan.Claim) bool {
	endpoints := c.Port.Cluster
	if c.LocalPolicy() {
		endpoints = c.Port.Local
	}
	return len(endpoints) > 1 && !c.Service.NoFailover
}

func (m *Monitor) touchService(name model.Name) {
	for f := range plan.Claims(m.plan.Load().Service(name)) {
		m.touch(f)
	}
}

// giveUp lets refusals reach the clients of those Services at once that still use an endpoint.
func (m *Monitor) giveUp(uses []model.Use) {
	const lasting = 15 * time.Second
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, use := range uses {
		if name := use.Service.Name; m.inUse(use) {
			m.hopeless[name] = time.Now().Add(lasting)
			m.touchService(name)
		}
	}
}

// inUse reports whether the rules send new connections to an endpoint.
func (m *Monitor) inUse(use model.Use) bool {
	port := m.plan.Load().Service(use.Service.Name).Port(use.Port)
	return port != nil && (model.Contains(port.Cluster, use.Endpoint) || model.Contains(port.Local, use.Endpoint))
}

// losesEndpoints reports whether a flow that may stay in old may not in next. Either may be nil.
func losesEndpoints(old, next *model.Resolved) bool {
	for i := 0; old != nil && i < len(old.Ports); i++ {
		port := next.Port(old.Ports[i].ServicePort)
		for _, e := range old.Ports[i].Serving {
			if port == nil || !model.Contains(port.Serving, e) {
				return true
			}
		}
	}
	return false
}
