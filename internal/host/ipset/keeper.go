package ipset

import (
	"context"
	"errors"
	"maps"
	"math/bits"
	"net/netip"
	"sync"
	"time"

	"github.com/vishvananda/netlink/nl"
	"k8s.io/klog/v2"

	"github.com/sluice/sluice/internal/budget"
	"github.com/sluice/sluice/internal/host/nfnetlink"
	"github.com/sluice/sluice/pkg/ipfamily"
)

// A rule cannot make a set's hash table grow: it fails to add a member to a bucket
// that has 12. With 2 to a bucket on average, that happens once in ten million times.
const (
	membersPerBucket = 2
	minBuckets       = 64 // The kernel's least.
	// roomyBuckets bounds the empty room of a Keeper's sets, to 64 MB. Further sets
	// start with smallBuckets at most, and all grow once they are half full.
	roomyBuckets = 8 << 20
	smallBuckets = 256
)

const (
	tendPeriod = 2 * time.Second
)

// looks is the share of the time for looking at the sets.
var looks = &budget.Budget{Share: 0.01}

// Spec describes a set.
type Spec struct {
	// Room is the number of members that it should be ready for.
	Room int
	// Timeout is how long a member stays after it was last added.
	Timeout time.Duration
}

// Keeper owns one family's sets whose names have a prefix. One goroutine may use it.
type Keeper struct {
	family ipfamily.Family
	prefix string

	// mu guards the rest against the goroutine of Tend.
	mu     sync.Mutex
	wanted map[string]Spec
	// have has the sets in the kernel, and is nil while they are not known.
	have    map[string]shape
	buckets int             // of those
	missing map[string]bool // wanted, and perhaps not ready for use
	// dropped has the sets that were given up, and whose members must not return with them.
	dropped map[string]bool
	tending bool
	tendAt  time.Time
}

// NewKeeper touches no kernel.
func NewKeeper(family ipfamily.Family, prefix string) *Keeper {
	return &Keeper{
		family: family, prefix: prefix,
		wanted: map[string]Spec{}, missing: map[string]bool{}, dropped: map[string]bool{},
	}
}

// Update takes the sets that have changed, with the zero Spec for one that is given
// up, and creates those that are missing. The first call must have all. doubt says
// that another program may have destroyed some. After an error, a later call goes on.
func (k *Keeper) Update(changes map[string]Spec, doubt bool) error {
	k.mu.Lock()
	defer k.mu.Unlock()
	for name, spec := range changes {
		old, known := k.wanted[name]
		switch spec {
		case old:
			continue
		case Spec{}:
			delete(k.wanted, name)
			delete(k.missing, name)
			k.dropped[name] = true
		default:
			k.wanted[name] = spec
			if !known {
				k.missing[name] = true
			} else {
				k.tendAt = time.Time{}
			}
		}
	}
	var c conn
	defer c.close()
	if k.have == nil || doubt && len(k.wanted) > 0 {
		k.have, k.buckets = nil, 0
		headers, err := c.list(k.prefix)
		if err != nil {
			return err
		}
		k.have = map[string]shape{}
		for name, h := range headers {
			k.record(name, h.shape)
		}
		for name := range k.wanted {
			k.missing[name] = true
		}
	}
	for name := range k.missing {
		if err := k.prepare(&c, name); err != nil {
			return err
		}
		delete(k.missing, name)
		delete(k.dropped, name)
	}
	return nil
}

// prepare makes a wanted set ready for use.
func (k *Keeper) prepare(c *conn, name string) error {
	if _, exists := k.have[name]; exists && k.dropped[name] {
		return c.do(nl.IPSET_CMD_FLUSH, name)
	} else if exists {
		return nil
	}
	s := k.shapeFor(k.wanted[name], header{})
	if err := c.create(k.family, name, s); err != nil {
		return err
	}
	k.record(name, s)
	return nil
}

// record notes a set's shape. The zero shape says that it is gone.
func (k *Keeper) record(name string, s shape) {
	if k.have == nil {
		return
	}
	k.buckets += s.buckets - k.have[name].buckets
	k.have[name] = s
	if s == (shape{}) {
		delete(k.have, name)
	}
}

func bucketsFor(members int) int {
	return 1 << bits.Len(uint(max(members/membersPerBucket, minBuckets)-1))
}

// shapeFor returns the shape that a set should have. It never shrinks.
func (k *Keeper) shapeFor(spec Spec, now header) shape {
	buckets := bucketsFor(spec.Room)
	if k.buckets-now.buckets+buckets > roomyBuckets {
		buckets = min(buckets, smallBuckets)
	}
	if now.members > now.buckets {
		buckets = max(buckets, bucketsFor(min(8*now.members, maxMembers)))
	}
	return shape{max(buckets, now.buckets), int(spec.Timeout.Seconds())}
}

// Tend should be called about once a second, and does not block. It has unused sets
// destroyed, and those replaced that are too small or have another time-out.
func (k *Keeper) Tend(ctx context.Context) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.tending || len(k.have) == 0 || time.Now().Before(k.tendAt) {
		return
	}
	k.tending, k.tendAt = true, time.Now().Add(tendPeriod)
	go func() {
		if err := k.tend(ctx); err != nil {
			klog.FromContext(ctx).Error(err, "Cannot keep the ipsets for ClientIP affinity up to date")
		}
		k.mu.Lock()
		defer k.mu.Unlock()
		k.tending = false
	}()
}

func (k *Keeper) tend(ctx context.Context) error {
	var c conn
	defer c.close()
	start := time.Now()
	headers, err := c.list(k.prefix)
	k.mu.Lock()
	if !k.tendAt.IsZero() {
		k.tendAt = k.tendAt.Add(looks.Rest(time.Since(start)))
	}
	// A set that was never created has nothing to forget.
	maps.DeleteFunc(k.dropped, func(name string, _ bool) bool { return k.have != nil && k.have[name] == shape{} })
	k.mu.Unlock()
	for name, h := range headers {
		if ctx.Err() != nil {
			return nil
		}
		if failure := k.tendOne(&c, name, h); err == nil {
			err = failure
		}
	}
	return err
}

func (k *Keeper) tendOne(c *conn, name string, now header) error {
	k.mu.Lock()
	spec, wanted := k.wanted[name]
	if !wanted {
		defer k.mu.Unlock() // It must not be wanted again meanwhile.
		if now.references > 0 {
			return nil
		}
		if err := c.do(nl.IPSET_CMD_DESTROY, name); err != nil {
			return err
		}
		k.record(name, shape{})
		return nil
	}
	next := k.shapeFor(spec, now)
	k.mu.Unlock()
	if next == now.shape {
		return nil
	}
	if err := k.replace(c, name, now.shape, next); err != nil {
		return err
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	k.record(name, next)
	return nil
}

// replace gives a set another shape, while rules use it. Its members stay, and a
// new time-out counts from when each was last added.
func (k *Keeper) replace(c *conn, name string, old, next shape) (err error) {
	temporary, extra := k.prefix+"1TMP", next.seconds-old.seconds
	copied, err := c.members(name)
	if err != nil {
		return err
	}
	if err := errors.Join(c.do(nl.IPSET_CMD_DESTROY, temporary), c.create(k.family, temporary, next)); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, c.do(nl.IPSET_CMD_DESTROY, temporary)) }()
	if err := c.add(temporary, copied, extra); err != nil {
		return err
	}
	const otherName = nl.IPSET_ATTR_TYPENAME // The two attributes have one number.
	if err := c.do(nl.IPSET_CMD_SWAP, name, nfnetlink.String(otherName, temporary)); err != nil {
		return err
	}
	// Rules have gone on adding to the old set during the copy.
	late, err := c.members(temporary)
	if err != nil {
		return err
	}
	maps.DeleteFunc(late, func(address netip.Addr, seconds int) bool { return seconds <= copied[address] })
	return c.add(name, late, extra)
}
