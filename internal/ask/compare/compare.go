// Package compare tells beforehand whether Sluice would treat a cluster's
// Services as the kube-proxy on this node does. It reads kube-proxy's rules from
// the kernel, follows each kind of client to each frontend through them, and holds
// the outcome against the plan that Sluice would make. It also checks which
// deliberate differences apply on this node. It changes nothing.
package compare

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"k8s.io/client-go/rest"
	"k8s.io/klog/v2"

	"github.com/sluice/sluice/internal/ask/running"
	"github.com/sluice/sluice/internal/budget"
	"github.com/sluice/sluice/internal/config"
	"github.com/sluice/sluice/internal/dataplane/planes"
	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/plan"
	"github.com/sluice/sluice/internal/source/api"
	"github.com/sluice/sluice/pkg/ipfamily"
)

// recheckPause is the least time between two looks at the frontends that differ.
const recheckPause = time.Second

// ErrRefused says that Sluice would not start with kube-proxy's settings.
var ErrRefused = errors.New("kube-proxy's settings would keep Sluice from starting")

// Options are what the operator says.
type Options struct {
	// Credentials and NodeName, if set, replace kube-proxy's.
	Credentials *rest.Config
	NodeName    string
	// Timeout bounds the wait for the API server's lists.
	Timeout time.Duration
	// Settle is how long a difference must last.
	Settle time.Duration
	// Progress is told what takes time. It may be nil.
	Progress func(string)
}

// comparison is one run.
type comparison struct {
	Options
	cluster *cluster
	kernel  *kernel
	// suspects are the frontends that have not agreed yet, sorted.
	suspects    map[ipfamily.Family][]plan.Frontend
	differences []Difference
}

// Run compares the rules of the kube-proxy on this node with Sluice's plan.
func Run(ctx context.Context, options Options) (Report, error) {
	proxy, err := findKubeProxy()
	if err != nil {
		return Report{}, err
	}
	if _, err := proxy.Configuration(); err != nil {
		return Report{}, err
	}
	settings, err := proxy.Settings()
	if err != nil {
		return Report{}, fmt.Errorf("%w: %w", ErrRefused, err)
	}
	planning := settings.Proxier().Options
	planning.NodeName = cmp.Or(options.NodeName, planning.NodeName)
	planner, err := plan.NewPlanner(planning)
	if err != nil {
		return Report{}, fmt.Errorf("%w: %w", ErrRefused, err)
	}
	if options.Credentials == nil {
		options.Credentials, err = proxy.Credentials(settings.Config.ClientConnection.Kubeconfig)
		if err != nil {
			return Report{}, fmt.Errorf("use kube-proxy's credentials (--kubeconfig replaces them): %w", err)
		}
	}
	c := &comparison{Options: options, cluster: &cluster{planner: planner, store: model.NewStore()}}
	source, err := api.New(options.Credentials, planning.NodeName, c.cluster.apply)
	if err != nil {
		return Report{}, err
	}
	ctx, stop := context.WithCancel(klog.NewContext(ctx, klog.New(nil)))
	defer stop()
	go source.Run(ctx)
	c.kernel, err = openKernel(ctx, settings)
	if err != nil {
		return Report{}, err
	}
	defer c.kernel.close()
	if err := c.cluster.await(ctx, source, options.Timeout); err != nil {
		return Report{}, err
	}
	r := Report{
		Node: planning.NodeName, Proxy: running.Describe(proxy.Proc), Mode: c.kernel.mode, Rules: c.kernel.where(),
		Warnings: settings.Warnings,
	}
	if err := c.run(ctx, &r); err != nil {
		return Report{}, err
	}
	if c.cluster.nodeMissing() {
		r.Warnings = append(r.Warnings, fmt.Sprintf("there is no Node %q; check --hostname-override", r.Node))
	}
	ofNode, err := c.node(settings).affected(ctx)
	if err != nil {
		return Report{}, err
	}
	ofServices, services := c.cluster.affected(settings.Proxier())
	r.Services, r.Affected = services, append(append([]Affected{}, ofNode...), ofServices...)
	r.Agree = !r.Differs() && r.count(Minor) == 0
	return r, nil
}

func (c *comparison) node(settings *config.Settings) node {
	var plans []*plan.Plan
	for _, family := range ipfamily.All() {
		if p := c.cluster.newest(family); p != nil {
			plans = append(plans, p)
		}
	}
	own := settings.Proxier()
	return node{
		mode: c.kernel.mode, plane: planes.Offline(planes.Choice{Mode: own.Mode, Dataplane: own.Dataplane}).Name(),
		ipvs: settings.Config.IPVS, lacksScheduler: settings.LacksScheduler(),
		neighbours: newNeighbours(c.kernel.backend, plans),
	}
}

func findKubeProxy() (running.Proxy, error) {
	proxies := running.All()
	if i := slices.IndexFunc(proxies, func(p running.Proxy) bool { return !p.IsSluice() }); i >= 0 {
		return proxies[i], nil
	}
	if len(proxies) > 0 {
		return running.Proxy{}, fmt.Errorf("no kube-proxy runs here to compare with: %s is Sluice",
			running.Describe(proxies[0].Proc))
	}
	return running.Proxy{}, errors.New("no kube-proxy is visible: run this as root on its node, " +
		"or through kubectl debug node --profile=sysadmin")
}

// run looks at every frontend, and then again at those that differ, until they
// agree or have had time to.
func (c *comparison) run(ctx context.Context, r *Report) (err error) {
	r.Frontends, err = c.pass(ctx)
	if err != nil {
		return err
	}
	first := c.differing()
	if first > 0 && c.Settle > 0 && c.Progress != nil {
		c.Progress(fmt.Sprintf("Frontends that differ: %d. Checking them again for up to %v...", first, c.Settle))
	}
	for deadline := time.Now().Add(c.Settle); c.differing() > 0 && time.Now().Before(deadline); {
		budget.Sleep(ctx, min(recheckPause, time.Until(deadline)))
		if _, err := c.pass(ctx); err != nil || ctx.Err() != nil {
			return cmp.Or(ctx.Err(), err)
		}
	}
	r.Rechecked, r.Differences = first-c.differing(), c.differences
	return nil
}

func (c *comparison) differing() int {
	return len(c.suspects[ipfamily.IPv4]) + len(c.suspects[ipfamily.IPv6])
}

// pass reads the rules anew and judges the suspects, or at first all frontends.
func (c *comparison) pass(ctx context.Context) (judged int, err error) {
	earlier := c.suspects
	c.suspects, c.differences = map[ipfamily.Family][]plan.Frontend{}, []Difference{}
	for _, family := range ipfamily.All() {
		p, frontends := c.cluster.newest(family), earlier[family]
		if p == nil || earlier != nil && len(frontends) == 0 {
			continue
		}
		rules, err := c.kernel.read(ctx, &p.Node, frontends)
		if err == nil && earlier == nil {
			frontends, err = allFrontends(rules, p)
		}
		if err == nil {
			err = c.judgeAll(rules, family, frontends)
		}
		if err != nil {
			return 0, fmt.Errorf("%s: %w", family, err)
		}
		judged += len(frontends)
	}
	return judged, nil
}

func (c *comparison) judgeAll(rules kernelRules, family ipfamily.Family, frontends []plan.Frontend) error {
	for _, f := range frontends {
		differences, err := judge(rules, c.kernel.mode, c.cluster.plansOf(family, f), f)
		if err != nil {
			return err
		}
		if len(differences) > 0 {
			c.suspects[family], c.differences = append(c.suspects[family], f), append(c.differences, differences...)
		}
	}
	return nil
}

// allFrontends returns those that either side has, sorted.
func allFrontends(rules kernelRules, p *plan.Plan) ([]plan.Frontend, error) {
	frontends, err := rules.frontends(p)
	for f := range p.Frontends() {
		if !f.HealthCheck {
			frontends = append(frontends, f)
		}
	}
	slices.SortFunc(frontends, plan.Frontend.Compare)
	return slices.Compact(frontends), err
}
