package iptrestore

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"k8s.io/klog/v2"
	"k8s.io/klog/v2/textlogger"

	"github.com/sluice/sluice/internal/host/nstest"
)

func TestMain(m *testing.M) { nstest.Main(m) }

// fixture is a real, empty kernel in one backend. A wrapper in front of
// iptables-restore logs each write, and runs the test's fault first.
type fixture struct {
	*testing.T
	backend Backend
	dir     string
	w       *Writer
	summary string // of the last watch
}

var (
	top   = Chain{"nat", "T-TOP"}
	gate  = Chain{"filter", "T-GATE"}
	jumps = []Jump{
		{From: Chain{"nat", "OUTPUT"}, Rule: `-m comment --comment "a b" -j T-TOP`},
		{From: Chain{"filter", "OUTPUT"}, Rule: "-j T-GATE"},
	}
)

func nat(name string) Chain { return Chain{"nat", name} }

func dnat(n int) string {
	return fmt.Sprintf("-p tcp -m tcp --dport %d -j DNAT --to-destination 127.0.0.1:%d", n, n)
}

func dnats(count int) (rules []string) {
	for n := 1; n <= count; n++ {
		rules = append(rules, dnat(n))
	}
	return rules
}

func onBothBackends(t *testing.T, test func(*fixture)) {
	for _, backend := range []Backend{NFT, Legacy} {
		t.Run(string(backend), func(t *testing.T) { test(newFixture(t, backend)) })
	}
}

func newFixture(t *testing.T, backend Backend) *fixture {
	b := &fixture{T: t, backend: backend, dir: t.TempDir()}
	name := "iptables-" + string(backend) + "-restore"
	program := findProgram(name)
	if program == "" {
		t.Fatalf("%s is not installed", name)
	}
	wipe := func() {
		b.sh(`nft flush ruleset; printf '*nat\nCOMMIT\n*filter\nCOMMIT\n' | XTABLES_LOCKFILE=/run/wipe.lock ` + program)
	}
	wipe()
	t.Cleanup(wipe)
	b.write(name, `#!/bin/sh
dir=`+b.dir+` real=`+program+`
input=$(cat)
case "$input" in *"
-"[SC]" "*) ;; *) printf '%s\n\f' "$input" >>$dir/log; . $dir/fault ;; esac
printf '%s\n' "$input" | exec $real "$@"
`)
	b.fault("")
	t.Setenv("PATH", b.dir+":"+os.Getenv("PATH"))
	b.restart()
	return b
}

func (b *fixture) write(name, text string) {
	b.must(os.WriteFile(filepath.Join(b.dir, name), []byte(text), 0o700))
}

// fault sets shell code that runs before each write, with $input and $real.
func (b *fixture) fault(script string) { b.write("fault", script+"\n") }

// restart replaces the Writer, as a new process would.
func (b *fixture) restart(more ...Jump) {
	kernel, err := Open(b.Context(), b.backend, IPv4)
	b.must(err)
	b.w, err = NewWriter(kernel, Config{
		Owned: map[string][]string{"nat": {"T-TOP", "T-X*"}, "filter": {"T-GATE", "T-X*"}},
		Jumps: append(more, jumps...),
	})
	b.must(err)
	b.set(top)
	b.set(gate)
}

func (b *fixture) must(err error) {
	b.Helper()
	if err != nil {
		b.Fatal(err)
	}
}

func (b *fixture) set(chain Chain, rules ...string) { b.must(b.w.Set(chain, rules)) }

func (b *fixture) sh(script string) string {
	b.Helper()
	var stderr strings.Builder
	cmd := exec.CommandContext(context.WithoutCancel(b.Context()), "sh", "-ec", script)
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		b.Fatalf("%s: %v: %s", script, err, &stderr)
	}
	return string(out)
}

func (b *fixture) iptables(args string) string {
	b.Helper()
	return b.sh("iptables-" + string(b.backend) + " -w " + args)
}

// writes returns the restore inputs since its last call.
func (b *fixture) writes() []string {
	path := filepath.Join(b.dir, "log")
	log, _ := os.ReadFile(path) // There is none if nothing was written.
	_ = os.Remove(path)
	return strings.FieldsFunc(string(log), func(r rune) bool { return r == '\f' })
}

// apply writes at once, collects, and checks the kernel against what is wanted.
func (b *fixture) apply() {
	b.Helper()
	err := b.w.Apply(b.Context())
	b.must(err)
	for b.hasGarbage() {
		err = b.w.Collect(b.Context())
		b.must(err)
	}
	b.expectConverged()
}

func (b *fixture) hasGarbage() bool {
	at, garbage := b.w.GarbageAt()
	return garbage && !at.After(time.Now())
}

// logged returns a context whose log goes to the builder.
func (b *fixture) logged() (context.Context, *strings.Builder) {
	var log strings.Builder
	return klog.NewContext(b.Context(), textlogger.NewLogger(textlogger.NewConfig(textlogger.Output(&log)))), &log
}

func (b *fixture) expectConverged() {
	b.Helper()
	for _, table := range []string{"nat", "filter"} {
		var got, want []string
		for line := range strings.Lines(b.iptables("-t " + table + " -S")) {
			if strings.Contains(line, " T-") {
				got = append(got, strings.TrimSpace(line))
			}
		}
		for chain, rules := range b.w.want {
			if chain.Table != table {
				continue
			}
			want = append(want, "-N "+chain.Name)
			for _, rule := range rules {
				want = append(want, "-A "+chain.Name+" "+rule)
			}
		}
		for _, j := range b.w.config.Jumps {
			if j.From.Table == table {
				want = append(want, "-A "+j.From.Name+" "+j.Rule)
			}
		}
		byChain := func(a, b string) int { return strings.Compare(strings.Fields(a)[1], strings.Fields(b)[1]) }
		slices.SortStableFunc(got, byChain)
		slices.SortStableFunc(want, byChain)
		if diff := cmp.Diff(want, got); diff != "" {
			b.Fatalf("table %s (-want +kernel):\n%s", table, diff)
		}
	}
}

func (b *fixture) expectWrites(want ...string) {
	b.Helper()
	if diff := cmp.Diff(strings.Join(want, ""), strings.Join(b.writes(), "")); diff != "" {
		b.Fatalf("restore input (-want +got):\n%s", diff)
	}
}
