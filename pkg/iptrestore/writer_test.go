package iptrestore

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"
)

func TestOnlyChangedChainsAreWritten(t *testing.T) {
	onBothBackends(t, func(b *fixture) {
		b.iptables("-t nat -N OTHER")
		b.iptables("-t nat -A OUTPUT -j OTHER")
		b.set(top, "-j T-XA", "-j T-XB")
		b.set(nat("T-XA"), dnats(3)...)
		b.set(nat("T-XB"), dnat(4))
		b.apply()
		b.writes()

		b.set(nat("T-XB"), dnat(5))
		b.apply()
		b.expectWrites("*nat\n:T-XB - [0:0]\n-A T-XB " + dnat(5) + "\nCOMMIT\n")

		b.set(nat("T-XA"), dnat(1), dnat(3))
		b.apply()
		b.expectWrites("*nat\n-D T-XA " + dnat(2) + "\nCOMMIT\n")
		b.iptables("-t nat -C OUTPUT -j OTHER")
	})
}

func TestRestartAdoptsAndNeverWritesSavedText(t *testing.T) {
	onBothBackends(t, func(b *fixture) {
		b.set(nat("T-XA"), dnats(2)...)
		b.apply()
		b.writes()

		b.restart()
		b.set(nat("T-XA"), dnats(2)...)
		b.apply()
		b.expectWrites()

		b.restart()
		b.set(nat("T-XA"), dnat(1))
		b.apply()
		b.expectWrites("*nat\n:T-XA - [0:0]\n-A T-XA " + dnat(1) + "\nCOMMIT\n")
	})
}

func TestFilterGainsRulesBeforeNATAndLosesThemAfter(t *testing.T) {
	onBothBackends(t, func(b *fixture) {
		reject := func(n int) string {
			return fmt.Sprintf("-p tcp -m tcp --dport %d -j REJECT --reject-with tcp-reset", n)
		}
		b.set(top, dnat(1))
		b.set(gate, reject(2))
		b.apply()
		b.writes()

		b.set(top, dnat(2))
		b.set(gate, reject(1))
		b.apply()
		b.expectWrites(
			"*filter\n-A T-GATE "+reject(1)+"\nCOMMIT\n",
			"*nat\n:T-TOP - [0:0]\n-A T-TOP "+dnat(2)+"\nCOMMIT\n",
			"*filter\n:T-GATE - [0:0]\n-A T-GATE "+reject(1)+"\nCOMMIT\n")

		b.w.FilterLast()
		b.set(top, dnat(1))
		b.set(gate, reject(2))
		b.apply()
		b.expectWrites("*nat\n:T-TOP - [0:0]\n-A T-TOP "+dnat(1)+"\nCOMMIT\n",
			"*filter\n:T-GATE - [0:0]\n-A T-GATE "+reject(2)+"\nCOMMIT\n")
	})
}

func TestLargeLoadsAreChunkedOnlyOnNFT(t *testing.T) {
	onBothBackends(t, func(b *fixture) {
		var calls []string
		for n := 1; n <= 2*nftChunkChains+1; n++ {
			b.set(nat(fmt.Sprint("T-X", n)), dnat(n))
			calls = append(calls, fmt.Sprint("-j T-X", n))
		}
		b.set(top, calls...)
		b.apply()
		writes := b.writes()
		if chunked := len(writes) > 1; chunked != (b.backend == NFT) {
			b.Errorf("%d restores", len(writes))
		}
		if last := writes[len(writes)-1]; !strings.Contains(last, "-I OUTPUT "+jumps[0].Rule) {
			b.Errorf("the chains were not hooked in last:\n%s", last)
		}
		b.restart()
		b.apply() // All are garbage now.
	})
}

func TestPostroutingIsWrittenBeforeTheChainsThatRelyOnIt(t *testing.T) {
	b := newFixture(t, NFT)
	b.w.config.Jumps = append(slices.Clone(jumps), Jump{From: nat("POSTROUTING"), Rule: "-j T-XZ"})
	for _, rules := range [][]string{nil, {"-j RETURN"}} {
		b.writes()
		for n := range nftChunkChains {
			b.set(nat(fmt.Sprint("T-X", n)), rules...)
		}
		b.set(nat("T-XZ"), rules...)
		b.must(b.w.Converge(b.Context()))
	}
	if writes := b.writes(); len(writes) != 2 || !strings.Contains(writes[0], "-A T-XZ ") {
		t.Errorf("the first of %d writes lacks it", len(writes))
	}
}

func TestSetRefusesWhatIsNotOurs(t *testing.T) {
	b := newFixture(t, NFT)
	for _, bad := range []struct {
		chain Chain
		rule  string
	}{
		{nat("OUTPUT"), dnat(1)}, {Chain{"raw", "T-XA"}, ""}, {nat("T-X -j DROP"), ""},
		{nat("T-X" + strings.Repeat("A", 26)), ""},
		{top, dnat(1) + "\n-F OUTPUT"}, {top, "\r"},
	} {
		if err := b.w.Set(bad.chain, []string{bad.rule}); err == nil {
			t.Errorf("Set(%v, %q) was accepted", bad.chain, bad.rule)
		}
	}
	b.apply()
}

func TestAFailedWriteKeepsItsWork(t *testing.T) {
	onBothBackends(t, func(b *fixture) {
		b.set(top, dnats(3)...)
		b.apply()
		// The restore commits, and is killed before it can say so.
		b.fault(`printf '%s\n' "$input" | $real "$@"; kill -9 $$`)
		b.set(top, dnats(2)...)
		if err := b.w.Apply(b.Context()); CauseOf(err) != CauseSystem {
			b.Fatalf("got %v", err)
		}
		b.fault("exit 4")
		b.set(top, dnat(1))
		if err := b.w.Apply(b.Context()); err == nil {
			b.Fatal("the write worked")
		}
		b.fault("")
		b.writes()
		b.must(b.w.Converge(b.Context()))
		b.expectWrites("*nat\n:T-TOP - [0:0]\n-A T-TOP " + dnat(1) + "\nCOMMIT\n")
		b.expectConverged()
	})
}

func TestTryAsksTheKernelAndChangesNoRule(t *testing.T) {
	onBothBackends(t, func(b *fixture) {
		b.set(top, dnat(1))
		b.apply()
		b.must(b.w.Try(b.Context(), map[Chain][]string{top: {dnat(2), "-j T-XMISSING"}}))
		// iptables accepts this; only the kernel knows that REJECT is for filter.
		if err := b.w.Try(b.Context(), map[Chain][]string{top: {"-j REJECT"}}); CauseOf(err) != CauseRejected {
			b.Errorf("got %v", err)
		}
		b.apply()
	})
}

func TestAChainThatOthersJumpToIsEmptiedAndReported(t *testing.T) {
	onBothBackends(t, func(b *fixture) {
		for _, name := range []string{"T-XA", "T-XB", "T-XC"} {
			b.set(nat(name), dnat(1))
		}
		b.apply()
		b.iptables("-t nat -A PREROUTING -j T-XB")
		b.restart()
		b.must(b.w.Load(b.Context()))
		ctx, log := b.logged()
		b.must(b.w.Collect(ctx))
		left := b.iptables("-t nat -S | grep T-X")
		if !strings.Contains(log.String(), "T-XB") || left != "-N T-XB\n-A PREROUTING -j T-XB\n" {
			b.Fatalf("logged %s, left:\n%s", log, left)
		}
		b.w.garbage.retry.Until = time.Time{}
		log.Reset()
		if err := b.w.Collect(ctx); err != nil || log.Len() > 0 || b.w.Dirty() || b.hasGarbage() {
			b.Fatalf("a retry gave %v and logged %s, or left work", err, log)
		}
		b.iptables("-t nat -D PREROUTING -j T-XB")
		b.w.garbage.retry.Until = time.Time{}
		b.apply()
	})
}

func TestFailingDeletionsDelayNoChange(t *testing.T) {
	onBothBackends(t, func(b *fixture) {
		b.set(nat("T-XA"), dnat(1))
		b.apply()
		b.w.Delete(nat("T-XA"))
		b.fault(`case "$input" in *T-XA*) echo 'Cannot allocate memory' >&2; exit 4;; esac`)
		for n := range 2 {
			if err := b.w.Collect(b.Context()); err == nil {
				b.Fatal("the deletion worked")
			}
			b.set(top, dnat(n+1))
			err := b.w.Apply(b.Context())
			b.must(err)
		}
		b.fault("")
		b.must(b.w.Converge(b.Context()))
		b.expectConverged()
	})
}

func TestRemoveAll(t *testing.T) {
	onBothBackends(t, func(b *fixture) {
		b.set(top, "-j T-XA")
		b.set(nat("T-XA"), dnat(1))
		b.apply()
		b.iptables("-A OUTPUT -j T-GATE") // A second copy of the jump.
		b.must(b.w.RemoveAll(b.Context()))
		if left := b.iptables("-t nat -S") + b.iptables("-S"); strings.Contains(left, "T-") {
			b.Errorf("left:\n%s", left)
		}
	})
}

func TestAHungRestoreIsEndedAndRetried(t *testing.T) {
	onBothBackends(t, func(b *fixture) {
		b.set(top, dnat(1))
		b.fault("sleep 600 & wait")
		b.w.baseTimeout = 50 * time.Millisecond
		first := b.w.timeout()
		err := b.w.Apply(b.Context())
		if CauseOf(err) != CauseTimeout || b.w.timeout() != 2*first {
			b.Fatalf("got %v, and a limit of %v after %v", err, b.w.timeout(), first)
		}
		rival := grab(b.T)
		if rival == nil {
			b.Fatal("the lock is still held")
		}
		unlock(rival)
		b.fault("")
		b.w.baseTimeout = time.Minute
		b.must(b.w.Converge(b.Context()))
		b.expectConverged()
	})
}

func TestConvergeGivesTheLastFailure(t *testing.T) {
	b := newFixture(t, NFT)
	b.set(top, dnat(1))
	b.fault("echo line 3: Cannot allocate memory >&2; exit 4")
	ctx, cancel := context.WithCancel(t.Context())
	go func() {
		// The third write shows that an earlier one has failed.
		writes := 0
		waitFor(func() bool { writes += len(b.writes()); return writes >= 3 })
		cancel()
	}()
	err := b.w.Converge(ctx)
	if !errors.Is(err, context.Canceled) || !strings.Contains(err.Error(), "Cannot allocate memory") {
		t.Errorf("got %v", err)
	}
}

func TestConvergeGivesUpOnARuleThatCannotLoad(t *testing.T) {
	onBothBackends(t, func(b *fixture) {
		// iptables refuses the first two, and only the kernel the last.
		for _, rule := range []string{"-p tcp -m tcp --dport 99999", "-m no-such-match", "-j REJECT"} {
			b.set(top, dnat(1))
			b.apply()
			b.writes()
			b.set(top, rule)
			ctx, cancel := context.WithTimeout(b.Context(), time.Minute)
			err := b.w.Converge(ctx)
			attempts := filter(b.writes(), func(input string) bool { return strings.Contains(input, rule) })
			if writes := len(attempts); CauseOf(err) != CauseRejected || ctx.Err() != nil || writes != 2 {
				b.Errorf("%s: got %v after %d writes", rule, err, writes)
			}
			cancel()
		}
	})
}

func TestConvergeOutlastsARejectionThatAFlushCaused(t *testing.T) {
	onBothBackends(t, func(b *fixture) {
		b.seed()
		b.iptables("-t nat -F")
		b.iptables("-t nat -X")
		b.set(top, "-j T-XA", "-j T-XB")
		b.must(b.w.Converge(b.Context()))
		b.expectConverged()
	})
}

func waitFor(condition func() bool) bool {
	for deadline := time.Now().Add(30 * time.Second); time.Now().Before(deadline); time.Sleep(5 * time.Millisecond) {
		if condition() {
			return true
		}
	}
	return false
}

func TestSupports(t *testing.T) {
	onBothBackends(t, func(b *fixture) {
		b.must(b.w.kernel.Supports(b.Context(), "filter", "-m recent --set"))
		if err := b.w.kernel.Supports(b.Context(), "filter", "-m no-such-match"); !errors.Is(err, ErrUnsupported) {
			b.Errorf("got %v", err)
		}
		b.apply()
	})
}
