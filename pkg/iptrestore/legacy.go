package iptrestore

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"slices"
	"strings"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/sluice/sluice/internal/budget"
)

// urgentReads is for a table whose built-in chains have changed, as in a flush.
var urgentReads = &budget.Budget{Share: 0.25}

const maxUrgentGap = 2 * time.Second

// urgency is how likely it is that another program has changed our rules.
type urgency uint8

const (
	routine urgency = iota
	shrunk          // the table got smaller, as a busy neighbour's often does
	urgent          // its built-in chains changed
)

// legacyDriver does as much as it can in each run of iptables, since each
// copies the whole table. It writes under the xtables lock.
type legacyDriver struct {
	*Kernel
	seen    map[string]tableInfo // by table, at the last look
	urgency map[string]urgency   // by table, since it was last read
}

func newLegacy(k *Kernel) driver {
	return &legacyDriver{Kernel: k, seen: map[string]tableInfo{}, urgency: map[string]urgency{}}
}

func (d *legacyDriver) chainNames(ctx context.Context, table string) ([]string, error) {
	s, err := d.read(ctx, table, func(string) bool { return false }, false)
	return slices.Sorted(maps.Keys(s.chains)), err
}

func (d *legacyDriver) read(
	ctx context.Context, table string, keep func(string) bool, counters bool,
) (snapshot, error) {
	if exists, err := d.tableExists(table); !exists {
		return snapshot{}, err
	}
	l := newListing(keep)
	c := command{path: d.save, args: []string{"-t", table}, stdout: l, timeout: readTimeout}
	if counters {
		c.args = append(c.args, "--counters")
	}
	out, err := c.run(ctx)
	if !incompatible(err) {
		return snapshot{chains: l.result(), policies: l.policies, cpu: out.cpu}, err
	}
	// It stopped at a rule that it cannot print, but had named every chain. The
	// built-in chains are listed apart, being the likely ones to hold that rule.
	names := slices.Sorted(maps.Keys(l.result()))
	kept := filter(names, keep)
	others := without(kept, []string{"PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING"})
	s, err := d.list(ctx, table, [][]string{without(kept, others), others}, counters)
	return s.withNames(names), err
}

func (d *legacyDriver) readChains(ctx context.Context, table string, names []string, counters bool) (snapshot, error) {
	names = slices.Sorted(slices.Values(names))
	named := func(name string) bool { _, found := slices.BinarySearch(names, name); return found }
	s, err := d.read(ctx, table, named, counters)
	maps.DeleteFunc(s.chains, func(name string, _ []string) bool { return !named(name) })
	return s, err
}

func (d *legacyDriver) findJump(ctx context.Context, j Jump) (bool, error) {
	input := fmt.Appendf(nil, "*%s\n-C %s %s\nCOMMIT\n", j.From.Table, j.From.Name, j.Rule)
	_, err := d.runRestore(ctx, command{stdin: input, timeout: readTimeout})
	if CauseOf(err) == CauseRejected {
		return false, nil
	}
	return err == nil, err
}

// honoursLockFile reports whether iptables reads XTABLES_LOCKFILE.
func (d *legacyDriver) honoursLockFile() bool {
	return slices.Compare(d.version[:], []int{1, 8, 6}) >= 0
}

// lockOptions has the child lock a private file: the caller either holds the
// real lock or commits nothing.
func (d *legacyDriver) lockOptions(c *command) {
	c.privateLock = d.honoursLockFile()
	if !c.privateLock {
		c.args = append(c.args, "-w", "5")
	}
}

func (d *legacyDriver) begin(ctx context.Context, s *session, patience time.Duration) (err error) {
	s.lock, err = s.config.Lock.acquire(ctx, patience)
	if err != nil {
		return err
	}
	if !d.honoursLockFile() { // The lock is free now, but iptables must take it itself.
		s.config.Lock.release(s.lock)
		s.lock = nil
		return nil
	}
	s.acquired = time.Now()
	return d.recheck(ctx, s.Writer)
}

func (d *legacyDriver) end(s *session) {
	if s.lock == nil {
		return
	}
	for _, table := range s.tables {
		if info, err := d.info(table); err == nil { // Or else Watch takes our write for another's, and looks.
			d.seen[table] = info
		}
	}
	s.cost.LockHold = time.Since(s.acquired)
	s.config.Lock.release(s.lock)
}

// recheck runs under the lock, before our write hides what its last holder did.
func (d *legacyDriver) recheck(ctx context.Context, w *Writer) error {
	for _, table := range w.tables {
		if err := d.lookForChange(w, table); err != nil {
			return err
		}
		// A jump that we take for missing may have been added: look again.
		if d.urgency[table] == urgent &&
			slices.ContainsFunc(w.jumpsIn(table), func(j Jump) bool { return w.missing[j] }) {
			w.unread[table] = true
		}
	}
	return w.Load(ctx)
}

func (d *legacyDriver) fit(steps []step, _ int) int { return len(steps) }

func (d *legacyDriver) collect(ctx context.Context, s *session) error {
	g := &s.garbage
	return s.dropByTable(ctx, stepsFor(replace, g.filled, nil, len(g.all)),
		stepsFor(remove, g.all, g.pinned, len(g.all)))
}

func (d *legacyDriver) dueChecks(w *Writer) (checks []check, err error) {
	for _, table := range w.tables {
		if err := d.lookForChange(w, table); err != nil {
			return nil, err
		}
		last := w.watch.lastRead[table]
		rest := min(urgentReads.Rest(last.cost), maxUrgentGap-last.cost)
		if d.urgency[table] == urgent && time.Since(last.at) >= rest {
			checks = append(checks, check{table: table})
		}
	}
	return checks, nil
}

// doubt has no way to rule an edit out: one can leave the table's size as it was.
func (d *legacyDriver) doubt(w *Writer) (possible, likely bool) {
	return true, slices.ContainsFunc(w.tables, func(table string) bool { return d.urgency[table] == shrunk })
}

func (d *legacyDriver) beforeRead(table string) (err error) {
	d.urgency[table] = routine
	d.seen[table], err = d.info(table)
	return err
}

// lookForChange compares a table's size and layout with those last seen.
func (d *legacyDriver) lookForChange(w *Writer, table string) error {
	now, err := d.info(table)
	if err != nil {
		return err
	}
	before, level := d.seen[table], routine
	switch {
	case now.hookEntry != before.hookEntry || now.underflow != before.underflow:
		level = urgent
	case now.entries < before.entries && int(now.entries) < w.rules[table] && len(w.dirty) == 0:
		level = urgent // Too few to be all of ours.
	case now.size < before.size:
		level = shrunk
	}
	d.seen[table], d.urgency[table] = now, max(d.urgency[table], level)
	return nil
}

// tableInfo is the kernel's struct ipt_getinfo: the size and layout of a table.
// Built-in chains come first in a table, so their offsets move exactly when a
// rule is added to one or removed from it.
type tableInfo struct {
	name       [32]byte
	validHooks uint32
	hookEntry  [5]uint32
	underflow  [5]uint32
	entries    uint32
	size       uint32
}

// tableExists must come before any other question: asking creates a table.
func (d *legacyDriver) tableExists(table string) (bool, error) {
	path := "/proc/net/ip_tables_names"
	if d.family == IPv6 {
		path = "/proc/net/ip6_tables_names"
	}
	names, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return false, nil
	}
	return slices.Contains(strings.Fields(string(names)), table), err
}

// info takes no lock. It returns the zero value if there is no such table.
func (d *legacyDriver) info(table string) (tableInfo, error) {
	const soGetInfo = 64 // IPT_SO_GET_INFO and IP6T_SO_GET_INFO
	var info tableInfo
	if exists, err := d.tableExists(table); !exists {
		return info, err
	}
	domain, level := unix.AF_INET, unix.IPPROTO_IP
	if d.family == IPv6 {
		domain, level = unix.AF_INET6, unix.IPPROTO_IPV6
	}
	fd, err := unix.Socket(domain, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return info, fmt.Errorf("ask about table %s: %w", table, err)
	}
	defer unix.Close(fd)
	copy(info.name[:len(info.name)-1], table)
	size := uint32(unsafe.Sizeof(info))
	_, _, errno := unix.Syscall6(unix.SYS_GETSOCKOPT, uintptr(fd), uintptr(level), soGetInfo,
		uintptr(unsafe.Pointer(&info)), uintptr(unsafe.Pointer(&size)), 0)
	if errno != 0 {
		return tableInfo{}, fmt.Errorf("ask about table %s: %w", table, errno)
	}
	return info, nil
}
