package compare

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/sluice/sluice/internal/host"
	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/plan"
	"github.com/sluice/sluice/internal/source/api"
	"github.com/sluice/sluice/pkg/ipfamily"
)

// maxHistory bounds the plans that are kept for a frontend that keeps changing.
const maxHistory = 256

// cluster follows the API server, and keeps the plans that Sluice would have.
type cluster struct {
	planner *plan.Planner

	mu    sync.Mutex
	store *model.Store
	plans map[ipfamily.Family]*history
}

// history is one family's plan, with the earlier ones of each frontend that has changed.
type history struct {
	*plan.Plan
	earlier map[plan.Frontend][]*plan.Plan
}

func (c *cluster) apply(u *model.Update) {
	c.mu.Lock()
	defer c.mu.Unlock()
	changes, _ := c.store.Apply(u)
	for _, h := range c.plans {
		before := h.Snapshot()
		for _, change := range changes {
			h.Set(change.Service, c.planner.Resolve(c.store.Entry(change.Service), h.Node.Viewpoint, nil))
		}
		for _, f := range h.Touched() {
			earlier := h.earlier[f]
			h.earlier[f] = append(earlier[max(0, len(earlier)-maxHistory):], before)
		}
	}
}

// await waits for the complete lists, and makes the plans.
func (c *cluster) await(ctx context.Context, source *api.Source, timeout time.Duration) error {
	err := wait.PollUntilContextTimeout(ctx, 20*time.Millisecond, timeout, true, func(context.Context) (bool, error) {
		c.mu.Lock()
		defer c.mu.Unlock()
		return c.store.Complete(), nil
	})
	if status := source.Status(); err != nil {
		if status.Error != "" {
			err = errors.New(status.Error)
		}
		return fmt.Errorf("no complete lists from %s in %v: %w", status.Location, timeout, err)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.plans = map[ipfamily.Family]*history{}
	for _, family := range ipfamily.All() {
		if family == ipfamily.IPv6 && host.CheckIPv6() != nil {
			continue
		}
		addresses, err := host.Addresses(family)
		if err != nil {
			return err
		}
		p := c.planner.Plan(c.store.Snapshot, family, addresses)
		p.Touched()
		c.plans[family] = &history{p, map[plan.Frontend][]*plan.Plan{}}
	}
	return nil
}

// newest returns a family's plan as it is now, or nil if the node lacks the family.
func (c *cluster) newest(family ipfamily.Family) *plan.Plan {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.plans[family] == nil {
		return nil
	}
	return c.plans[family].Snapshot()
}

// plansOf returns every plan that a frontend has had, the newest last.
func (c *cluster) plansOf(family ipfamily.Family, f plan.Frontend) []*plan.Plan {
	c.mu.Lock()
	defer c.mu.Unlock()
	h := c.plans[family]
	return append(append([]*plan.Plan{}, h.earlier[f]...), h.Snapshot())
}

func (c *cluster) nodeMissing() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.store.NodeMissing()
}
