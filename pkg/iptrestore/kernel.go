package iptrestore

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	"github.com/coreos/go-iptables/iptables"

	"github.com/sluice/sluice/pkg/ipfamily"
)

// Backend is one of the kernel's two implementations of iptables.
type Backend string

// The backends.
const (
	NFT    Backend = "nft"
	Legacy Backend = "legacy"
)

// The families that Open takes.
const (
	IPv4 = ipfamily.IPv4
	IPv6 = ipfamily.IPv6
)

// Kernel reads one family's rules in one backend. Only DeleteJumps changes a
// rule or waits for the xtables lock. It is safe for concurrent use.
type Kernel struct {
	backend Backend
	family  ipfamily.Family
	version [3]int
	driver  driver

	iptables, restore, save string
}

// Open finds the backend's programs, such as iptables-nft-restore, in PATH or
// the sbin folders. The error wraps ErrUnsupported if the node is known to lack the backend.
func Open(ctx context.Context, backend Backend, family ipfamily.Family) (*Kernel, error) {
	if drivers[backend] == nil {
		return nil, fmt.Errorf("unknown iptables backend %q: want %s or %s", backend, NFT, Legacy)
	}
	k := &Kernel{backend: backend, family: family}
	k.driver = drivers[backend](k)
	plain := "iptables"
	if family == IPv6 {
		plain = "ip6tables"
	}
	name := plain + "-" + string(backend)
	if backend == Legacy && findProgram(name) == "" && findProgram(plain+"-nft") == "" {
		name = plain // Before 1.8 there was only one backend.
	}
	k.iptables, k.restore, k.save = findProgram(name), findProgram(name+"-restore"), findProgram(name+"-save")
	if k.iptables == "" || k.restore == "" || k.save == "" {
		const format = "%w: %s with its -restore and -save is not in PATH or an sbin folder: %w"
		return nil, fmt.Errorf(format, ErrUnsupported, name, exec.ErrNotFound)
	}
	if err := k.readVersion(ctx); err != nil {
		return nil, err
	}
	return k, nil
}

func (k *Kernel) readVersion(ctx context.Context) error {
	var text strings.Builder
	out, err := command{path: k.iptables, args: []string{"--version"}, stdout: &text, timeout: readTimeout}.run(ctx)
	switch {
	case strings.Contains(out.stderr, "Protocol not supported"): // The kernel has no netlink for netfilter.
		return fmt.Errorf("%w: %s", ErrUnsupported, out.stderr)
	case err != nil:
		return err
	}
	_, number, _ := strings.Cut(text.String(), " v")
	if _, err := fmt.Sscanf(number, "%d.%d.%d", &k.version[0], &k.version[1], &k.version[2]); err != nil {
		return fmt.Errorf("%s --version printed %q: %w", k.iptables, text.String(), err)
	}
	return nil
}

// tool runs single commands. On legacy each of them takes the xtables lock.
func (k *Kernel) tool() (*iptables.IPTables, error) {
	const lockWaitSeconds = 60
	protocol := iptables.ProtocolIPv4
	if k.family == IPv6 {
		protocol = iptables.ProtocolIPv6
	}
	tool, err := iptables.New(iptables.IPFamily(protocol), iptables.Path(k.iptables), iptables.Timeout(lockWaitSeconds))
	if err != nil {
		return nil, fmt.Errorf("run %s: %w", k.iptables, err)
	}
	return tool, nil
}

func findProgram(name string) string {
	for _, dir := range []string{"", "/usr/local/sbin", "/usr/sbin", "/sbin"} {
		if path, err := exec.LookPath(filepath.Join(dir, name)); err == nil {
			return path
		}
	}
	return ""
}

// Backend returns the backend that k reads.
func (k *Kernel) Backend() Backend { return k.backend }

// Family returns the family that k reads.
func (k *Kernel) Family() ipfamily.Family { return k.family }

// Version returns the version of iptables, such as "1.8.9".
func (k *Kernel) Version() string {
	return fmt.Sprintf("%d.%d.%d", k.version[0], k.version[1], k.version[2])
}

// ErrUnsupported is positive evidence that iptables or the kernel lacks something.
// An error that may pass, such as a killed program or a lack of memory, never wraps it.
var ErrUnsupported = errors.New("not supported")

// probeChain is a name that never stays in the kernel.
const probeChain = "IPTRESTORE-PROBE"

// Supports returns nil if iptables and the kernel have every match and target
// of the rules, and an error that wraps ErrUnsupported if not. It commits
// nothing, but on legacy it makes the kernel create the table if there is none.
func (k *Kernel) Supports(ctx context.Context, table string, rules ...string) error {
	if err := checkRules(rules); err != nil {
		return err
	}
	input := render([]step{{chain: Chain{table, probeChain}, action: replace, rules: rules}})
	out, err := k.runRestore(ctx, command{args: []string{"--test"}, stdin: input, timeout: readTimeout})
	switch {
	case refused(err):
		return fmt.Errorf("%w: %w", ErrUnsupported, err)
	case strings.Contains(out.stderr, "missing kernel module") && !mentionsShortage(out.stderr):
		// From 1.8.8 iptables only warns, and leaves the refusal to the commit.
		return fmt.Errorf("%w: %s", ErrUnsupported, out.stderr)
	case strings.Contains(out.stderr, "unable to initialize table") && k.lacksTable(ctx, table):
		return fmt.Errorf("%w: %w", ErrUnsupported, err)
	}
	return err
}

// lacksTable asks iptables itself, since iptables-restore does not say why it cannot have a table.
func (k *Kernel) lacksTable(ctx context.Context, table string) bool {
	c := command{
		path: k.iptables, args: []string{"-t", table, "-S", "OUTPUT"}, stdout: io.Discard, timeout: readTimeout,
	}
	k.driver.lockOptions(&c)
	out, _ := c.run(ctx) // Only these words are evidence.
	return strings.Contains(out.stderr, "do you need to insmod?")
}

const readTimeout = 30 * time.Second

// runRestore runs iptables-restore --noflush.
func (k *Kernel) runRestore(ctx context.Context, c command) (outcome, error) {
	c.path, c.args = k.restore, append([]string{"--noflush"}, c.args...)
	k.driver.lockOptions(&c)
	if c.stdout == nil {
		c.stdout = io.Discard
	}
	return c.run(ctx)
}
