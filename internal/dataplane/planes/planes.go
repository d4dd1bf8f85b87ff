// Package planes is the one place that knows every data plane, and chooses one.
package planes

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"sync"
	"time"

	"k8s.io/klog/v2"

	"github.com/sluice/sluice/internal/dataplane"
	"github.com/sluice/sluice/internal/dataplane/iptables"
	"github.com/sluice/sluice/internal/dataplane/iptables/rules"
	"github.com/sluice/sluice/internal/dataplane/nftables"
	"github.com/sluice/sluice/internal/host"
	"github.com/sluice/sluice/internal/plan"
	"github.com/sluice/sluice/pkg/iptrestore"
)

// The data planes.
const (
	IPTables = "iptables"
	NFTables = nftables.Name
)

// Choice is the settings that decide on a data plane. Each may be empty.
type Choice struct {
	Mode, Dataplane string
	Backend         iptrestore.Backend
}

// candidates returns the data planes to try, the best first. A second one is
// only for settings that leave the choice open.
func (c Choice) candidates() []string {
	switch {
	case c.Dataplane != "":
		return []string{c.Dataplane}
	case c.Mode == IPTables, c.Mode == NFTables:
		return []string{c.Mode}
	case c.Backend != "":
		return []string{IPTables}
	}
	return []string{IPTables, NFTables}
}

// Choose calls open with the driver of the first candidate. It turns to the next only on
// positive evidence that the node lacks the first. After any other error it fails: a
// node that is merely in trouble must not move to another plane, and retire its rules.
func Choose(ctx context.Context, c Choice, open func(dataplane.Driver) error) error {
	var failure error
	for _, name := range c.candidates() {
		err := retry(ctx, func() error {
			driver, err := detect(ctx, name, c.Backend)
			if err != nil {
				return err
			}
			return open(driver)
		})
		if err == nil {
			if failure != nil {
				klog.FromContext(ctx).Error(failure,
					"The node cannot carry the first choice of data plane, so Sluice uses the other instead",
					"dataplane", name)
			}
			return nil
		}
		failure = errors.Join(failure, fmt.Errorf("the %s data plane: %w", name, err))
		if !errors.Is(err, iptrestore.ErrUnsupported) {
			break
		}
	}
	return failure
}

// retry spares the pod a restart if an error passes within a second or two.
func retry(ctx context.Context, attempt func() error) error {
	const firstPause, lastPause = 100 * time.Millisecond, time.Second
	for pause := firstPause; ; pause *= 2 {
		err := attempt()
		lasting := errors.Is(err, iptrestore.ErrUnsupported) || errors.Is(err, fs.ErrPermission)
		if err == nil || lasting || iptrestore.CauseOf(err) == iptrestore.CauseTimeout || pause > lastPause {
			return err
		}
		klog.FromContext(ctx).Error(err, "Cannot look at the kernel; trying again", "in", pause)
		select {
		case <-ctx.Done():
			return err
		case <-time.After(pause):
		}
	}
}

func detect(ctx context.Context, name string, backend iptrestore.Backend) (_ dataplane.Driver, err error) {
	if name == IPTables && backend == "" {
		backend, _, err = host.DetectBackend(ctx)
		if err != nil {
			return nil, err
		}
	}
	return newDriver(name, backend), nil
}

// Offline returns the first choice without a look at the kernel, for a preview.
func Offline(c Choice) dataplane.Driver { return newDriver(c.candidates()[0], c.Backend) }

func newDriver(name string, backend iptrestore.Backend) dataplane.Driver {
	if name == NFTables {
		return nftables.New()
	}
	return iptables.New(backend)
}

// Firewall opens the planes for a mode's part in the iptables firewall, beside
// another data plane. It is safe for concurrent use.
type Firewall struct {
	mu      sync.Mutex
	backend iptrestore.Backend
	driver  *iptables.Driver // Both families share its lock.
}

// NewFirewall detects the backend later, if it is empty.
func NewFirewall(backend iptrestore.Backend) *Firewall { return &Firewall{backend: backend} }

// Backend finds the backend, and then stays with it.
func (f *Firewall) Backend(ctx context.Context) (_ iptrestore.Backend, err error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.backend == "" {
		f.backend, _, err = host.DetectBackend(ctx)
	}
	if err == nil && f.driver == nil {
		f.driver = iptables.New(f.backend)
	}
	return f.backend, err
}

// Open opens one family's plane.
func (f *Firewall) Open(ctx context.Context, policy plan.Policy) (dataplane.Plane, error) {
	if _, err := f.Backend(ctx); err != nil {
		return nil, err
	}
	return f.driver.OpenFirewall(ctx, policy)
}

// CountedPackets reads the counters of dataplane.Features.Accounting. One that
// cannot be read is nil.
func CountedPackets() (invalidDropped, localhostAccepted *uint64) {
	counts, _ := host.CountedPackets()
	counted := func(name string) *uint64 {
		if packets, ok := counts[name]; ok {
			return &packets
		}
		return nil
	}
	return counted(rules.InvalidCounter), counted(rules.LocalhostCounter)
}
