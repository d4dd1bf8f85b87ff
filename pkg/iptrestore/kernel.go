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
// the sbin folders.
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
		return nil, fmt.Errorf("%s with its -restore and -save is not in PATH or an sbin folder: %w", name, exec.ErrNotFound)
	}
	tool, err := k.tool()
	if err != nil {
		return nil, err
	}
	k.version[0], k.version[1], k.version[2] = tool.GetIptablesVersion()
	return k, ctx.Err()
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

// ErrUnsupported is what Supports returns when the answer is no.
var ErrUnsupported = errors.New("not supported")

// Supports returns nil if iptables and the kernel have every match and target
// of the rules, and an error that wraps ErrUnsupported if not. It commits
// nothing, but on legacy it makes the kernel create the table if there is none.
func (k *Kernel) Supports(ctx context.Context, table string, rules ...string) error {
	const chain = "IPTRESTORE-PROBE"
	if err := checkRules(rules); err != nil {
		return err
	}
	input := render([]step{{chain: Chain{table, chain}, action: replace, rules: rules}})
	out, err := k.runRestore(ctx, command{args: []string{"--test"}, stdin: input, timeout: readTimeout})
	switch {
	case CauseOf(err) == CauseRejected:
		return fmt.Errorf("%w: %w", ErrUnsupported, err)
	case err != nil:
		return err
	case strings.Contains(out.stderr, "missing kernel module"):
		// From 1.8.8 iptables only warns, and leaves the refusal to the commit.
		return fmt.Errorf("%w: %s", ErrUnsupported, out.stderr)
	}
	return nil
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
