// Package nftables is the data plane for nftables. It writes one table in each
// family over netlink, and needs no other program.
//
// Package layout says what the table should hold. A plane keeps the last plan
// that it wrote, so a change is the difference between two plans for the
// frontends that changed. It reads the kernel only at the start, after a failed
// write, and after another program has committed.
package nftables

import (
	"context"
	"sync"

	"github.com/sluice/sluice/internal/dataplane"
	"github.com/sluice/sluice/internal/dataplane/nftables/kernel"
	"github.com/sluice/sluice/internal/dataplane/nftables/layout"
	"github.com/sluice/sluice/internal/plan"
	"github.com/sluice/sluice/pkg/ipfamily"
	"github.com/sluice/sluice/pkg/report"
)

// Name is the name of this data plane, and of its backend.
const Name = "nftables"

// session is a kernel.Session. Tests add the faults that no kernel makes on demand.
type session interface {
	Commit(*kernel.Batch) (int, error)
	Try(*kernel.Batch) (bool, error)
	ForeignCommits() (uint32, error)
	Close() error
}

// Driver is the dataplane.Driver for nftables.
type Driver struct {
	dial func() (session, error)

	mu      sync.Mutex
	session session // shared by the planes
	planes  int
}

// New returns a Driver.
func New() *Driver { return &Driver{dial: func() (session, error) { return kernel.Dial(0) }} }

// Name returns "nftables".
func (*Driver) Name() string { return Name }

// Backend returns "nftables".
func (*Driver) Backend() string { return Name }

// Preview renders a plan.
func (*Driver) Preview(p *plan.Plan) dataplane.Preview {
	return layout.View{Layout: layout.New(p.Node.Family), Plan: p}
}

// Open has the kernel check a table with every kind of rule, in a transaction
// that is then undone.
func (d *Driver) Open(ctx context.Context, policy plan.Policy) (dataplane.Plane, error) {
	table := kernel.Table{Family: policy.Family, Name: layout.Table}
	s, err := d.acquire()
	if err != nil {
		return nil, cannotCarry(table.Family, err)
	}
	reader, err := kernel.NewReader(table)
	if err != nil {
		d.release()
		return nil, cannotCarry(table.Family, err)
	}
	surveyReader, err := kernel.NewReader(table)
	if err != nil {
		_ = reader.Close() // The first error says more.
		d.release()
		return nil, cannotCarry(table.Family, err)
	}
	p := newPlane(s, table, reader, surveyReader, d.release)
	if err := p.probe(ctx, plan.Node{Policy: policy}); err != nil {
		p.Close()
		return nil, cannotCarry(table.Family, err)
	}
	return p, nil
}

func (d *Driver) acquire() (session, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.planes == 0 {
		s, err := d.dial()
		if err != nil {
			return nil, err
		}
		d.session = s
	}
	d.planes++
	return d.session, nil
}

func (d *Driver) release() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.planes--
	if d.planes == 0 {
		_ = d.session.Close() // Nothing is left to do about it.
	}
}

// Counters reads how many connections have come to a frontend since it was
// written. It returns nil if the kernel has no count for it.
func Counters(family ipfamily.Family, f plan.Frontend) (*report.Counters, error) {
	reader, err := kernel.NewReader(kernel.Table{Family: family, Name: layout.Table})
	if err != nil {
		return nil, err
	}
	defer reader.Close()
	set, key := layout.New(family).Counted(f)
	return reader.Counters(set.Name, key)
}
