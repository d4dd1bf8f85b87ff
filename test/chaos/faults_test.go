package chaos

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sluice/sluice/test/lab"
)

// fault is something that goes wrong, and is over when inject returns.
type fault struct {
	name string
	// calm is the longest pause before it.
	calm   time.Duration
	inject func(context.Context, *rand.Rand) error
}

var tables = []string{"filter", "nat", "mangle"}

func (w *world) apiFaults() []fault {
	// Long runs have longer calms, or the churn would spend them waiting.
	calm := min(*duration/2, 90*time.Second) + time.Second
	return []fault{{"kill -9 and restart", calm, func(ctx context.Context, random *rand.Rand) error {
		w.api.APIServer.Kill()
		return errors.Join(pause(ctx, random, time.Second), w.api.StartAPIServer(ctx))
	}}}
}

func (n *node) processFaults() []fault {
	return []fault{
		{"kill -9", 6 * time.Second,
			func(ctx context.Context, random *rand.Rand) error { return n.restart(ctx, random, 1) }},
		{"kill -9, and again as it starts", 6 * time.Second,
			func(ctx context.Context, random *rand.Rand) error { return n.restart(ctx, random, 2) }},
	}
}

func (n *node) restart(ctx context.Context, random *rand.Rand, times int) error {
	for range times {
		if err := pause(ctx, random, 400*time.Millisecond); err != nil {
			return err
		}
		if n.proxy().Exited() {
			return errors.New("the proxy has ended by itself")
		}
		n.proxy().Kill()
		if err := errors.Join(pause(ctx, random, 500*time.Millisecond), n.start()); err != nil {
			return err
		}
	}
	return n.proxy().WaitReady(ctx, patience)
}

func (n *node) writeFaults() []fault {
	if n.backend == lab.NFTables {
		// It runs no program and takes no lock. What spoils its writes is a race with a neighbour.
		return []fault{{"a neighbour empties a set and a chain", time.Second,
			func(ctx context.Context, _ *rand.Rand) error {
				for _, family := range lab.Families {
					// They may be gone, in a flush. Neither serves the untouched Services.
					_, _ = n.Run("nft",
						"flush set "+lab.ProxyTable(family)+" refused-service-ips; "+
							"flush chain "+lab.ProxyTable(family)+" reject-chain")
				}
				return ctx.Err()
			}}}
	}
	faults := []fault{{"another program holds the xtables lock", time.Second, n.holdLock}}
	for _, mode := range []string{"fail", "fail-between-tables", "fail-after-commit", "slow"} {
		faults = append(faults,
			fault{"restores " + mode, 2 * time.Second, func(ctx context.Context, random *rand.Rand) error {
				return n.spoilRestores(ctx, random, mode)
			}})
	}
	return faults
}

func (n *node) holdLock(ctx context.Context, random *rand.Rand) error {
	lock, err := os.OpenFile(n.LockPath(), os.O_CREATE|os.O_RDONLY, 0o600)
	if err != nil {
		return err
	}
	defer lock.Close()
	err = lab.Eventually(ctx, patience, func() error { return unix.Flock(int(lock.Fd()), unix.LOCK_EX|unix.LOCK_NB) })
	if err != nil {
		return fmt.Errorf("take the xtables lock: %w", err)
	}
	return pause(ctx, random, 2*time.Second)
}

// restoreWrapper stands in for iptables-restore ($real), and misbehaves as the
// file $dir/mode says. It leaves $dir/hit behind when it has.
const restoreWrapper = `
case "$*" in *--test*|*--version*) exec "$real" "$@" ;; esac
read -r mode <"$dir/mode"
[ -n "$mode" ] || exec "$real" "$@"
: >"$dir/hit"
case $mode in
slow) sleep 0.4; exec "$real" "$@" ;;
fail-between-tables) sed '/^COMMIT/q' | "$real" "$@" ;;
fail-after-commit) "$real" "$@" ;;
esac
echo "iptables-restore: Resource temporarily unavailable." >&2
exit 4
`

// wrapRestore returns a folder for the front of the proxy's PATH.
func (n *node) wrapRestore() (string, error) {
	dir := filepath.Join(n.Dir, "wrappers")
	errs := []error{os.Mkdir(dir, 0o700), os.WriteFile(filepath.Join(dir, "mode"), nil, 0o600)}
	for _, family := range lab.Families {
		name := n.backend.Tool(family, "-restore")
		tool, err := exec.LookPath(name)
		script := fmt.Sprintf("#!/bin/sh\nreal='%s' dir='%s'%s", tool, dir, restoreWrapper)
		errs = append(errs, err, os.WriteFile(filepath.Join(dir, name), []byte(script), 0o700))
	}
	return dir, errors.Join(errs...)
}

// spoilRestores lasts until a restore has met the fault, and a little longer.
func (n *node) spoilRestores(ctx context.Context, random *rand.Rand, mode string) error {
	modeFile, hitFile := filepath.Join(n.options.PathFirst, "mode"), filepath.Join(n.options.PathFirst, "hit")
	return errors.Join(
		os.RemoveAll(hitFile),
		os.WriteFile(modeFile, []byte(mode+"\n"), 0o600),
		lab.Eventually(ctx, patience, func() error { _, err := os.Stat(hitFile); return err }),
		pause(ctx, random, time.Second),
		os.WriteFile(modeFile, nil, 0o600),
	)
}

func (n *node) flushFaults() []fault {
	return []fault{
		{"flush nat", 5 * time.Second, func(ctx context.Context, random *rand.Rand) error {
			return n.flush(ctx, random, []lab.Family{pick(random, lab.Families...)}, "nat")
		}},
		{"flush filter or mangle", 3 * time.Second, func(ctx context.Context, random *rand.Rand) error {
			return n.flush(ctx, random, []lab.Family{pick(random, lab.Families...)}, pick(random, "filter", "mangle"))
		}},
		{"flush everything", 5 * time.Second, func(ctx context.Context, random *rand.Rand) error {
			return n.flush(ctx, random, lab.Families, tables...)
		}},
	}
}

// flush empties tables, with or without their chains, and waits for the repair.
func (n *node) flush(ctx context.Context, random *rand.Rand, families []lab.Family, tables ...string) error {
	// Only the loss of nat rules excuses a failed connection.
	repaired := func() {}
	if slices.Contains(tables, "nat") {
		repaired = n.beginFlush(families)
	}
	var input strings.Builder
	commands := pick(random, "-F", "-F\n-X")
	for _, table := range tables {
		fmt.Fprintf(&input, "*%s\n%s\nCOMMIT\n", table, commands)
	}
	for _, family := range families {
		// On nft, a chain that the proxy adds meanwhile can make -X fail.
		err := lab.Eventually(ctx, patience, func() error {
			cmd := n.Command(n.backend.Tool(family, "-restore"), "--noflush", "--wait")
			cmd.Stdin = strings.NewReader(input.String())
			if n.backend == lab.NFTables && slices.Contains(tables, "nat") {
				verb := map[bool]string{true: "flush", false: "delete"}[commands == "-F"]
				cmd = n.Command("nft", verb+" table "+lab.ProxyTable(family))
			}
			_, err := n.Output(cmd)
			return err
		})
		if err != nil {
			return err
		}
	}
	if err := n.awaitRoutes(ctx); err != nil {
		return err
	}
	repaired()
	return nil
}
