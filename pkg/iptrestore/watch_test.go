package iptrestore

import (
	"fmt"
	"net"
	"slices"
	"strings"
	"testing"
	"time"
)

// watch is Watch as if the last look had been a while ago, and waits for what that
// reads. With full it is a full comparison.
func (b *fixture) watch(full bool) string {
	b.Helper()
	for table := range b.w.watch.lastRead {
		b.w.watch.lastRead[table] = tableRead{time.Now().Add(-maxUrgentGap), time.Second}
	}
	if full {
		b.w.RequestCompare()
	}
	found, err := b.w.Watch(b.Context())
	b.must(err)
	if b.w.watch.scan != nil {
		<-b.w.watch.scan.done
		b.w.finishScan()
	}
	b.must(b.w.watch.err)
	drift := slices.Concat(found.Drift, b.w.takeDrift())
	b.summary = Summarize(drift, func(Chain) string { return "" })
	return fmt.Sprint(drift)
}

func (b *fixture) seed() {
	b.set(top, "-j T-XA")
	b.set(nat("T-XA"), dnats(2)...)
	b.set(nat("T-XB"), dnat(3))
	b.apply()
	b.writes()
}

func TestDriftIsFoundAndOnlyItIsRepaired(t *testing.T) {
	for _, c := range []struct {
		name, damage, found string
		full                bool
		untouched, summary  string
	}{
		{"flush", "-t nat -F",
			"[nat OUTPUT lost its jump to T-TOP nat T-TOP was emptied nat T-XA was emptied nat T-XB was emptied]",
			false, "T-GATE", "the nat table was flushed"},
		{"lost jump", "-D OUTPUT -j T-GATE", "[filter OUTPUT lost its jump to T-GATE]", false, "*nat",
			"filter OUTPUT lost its jump to T-GATE"},
		{"deleted rule", "-t nat -D T-XA 1", "[nat T-XA was edited]", true, "T-XB",
			"nat T-XA was edited"},
		{"edited rule", "-t nat -R T-XA 1 " + dnat(9),
			"[nat T-XA was edited]", true, "T-XB", "nat T-XA was edited"},
	} {
		t.Run(c.name, func(t *testing.T) {
			onBothBackends(t, func(b *fixture) {
				b.seed()
				for range 2 { // The same damage again is no spelling.
					b.iptables(c.damage)
					if got := b.watch(c.full); got != c.found || b.summary != c.summary {
						b.Fatalf("found %s (%s), want %s (%s)", got, b.summary, c.found, c.summary)
					}
					b.apply()
				}
				if writes := strings.Join(b.writes(), ""); strings.Contains(writes, c.untouched) {
					b.Errorf("the repair wrote %s:\n%s", c.untouched, writes)
				}
			})
		})
	}
}

func TestANeighbourCausesNoWrite(t *testing.T) {
	onBothBackends(t, func(b *fixture) {
		b.seed()
		b.iptables("-t nat -N OTHER")
		b.iptables("-t nat -I OUTPUT -j OTHER") // It takes first place, and keeps it.
		if got := b.watch(true); got != "[]" || b.w.Dirty() {
			b.Errorf("found %s", got)
		}
	})
}

func TestAnotherSpellingIsRepairedOnlyOnce(t *testing.T) {
	onBothBackends(t, func(b *fixture) {
		b.set(top, "-p tcp --dport 1 -s 10.0.0.1 -j RETURN")
		var found []string
		for range 3 {
			err := b.w.Apply(b.Context())
			b.must(err)
			b.iptables("-A INPUT -j RETURN") // Moves the generation.
			found = append(found, b.watch(true))
		}
		if found[0] == "[]" || found[1] != "[]" || found[2] != "[]" {
			b.Errorf("found %q", found)
		}
	})
}

func TestANativeRuleCausesNoRepairLoop(t *testing.T) {
	b := newFixture(t, NFT)
	b.seed()
	const native = " ip saddr '{ 192.0.2.1, 192.0.2.2 }' ct state new meta mark set 5"
	b.sh("nft add rule ip nat OUTPUT" + native)
	if got := b.watch(true); got != "[]" {
		t.Fatalf("found %s", got)
	}
	b.restart()
	b.set(top, "-j T-XA")
	b.set(nat("T-XA"), dnats(2)...)
	b.set(nat("T-XB"), dnat(3))
	b.must(b.w.Converge(t.Context()))
	b.expectWrites()

	b.sh("nft flush chain ip nat OUTPUT; nft add rule ip nat OUTPUT" + native + "; nft add rule ip nat T-XB" + native)
	if got := b.watch(true); !strings.Contains(got, "lost its jump") || !strings.Contains(got, "T-XB") {
		t.Fatalf("found %s", got)
	}
	b.must(b.w.Converge(t.Context()))
	got, jumps := b.watch(true), strings.Count(b.sh("nft list chain ip nat OUTPUT"), "jump T-TOP")
	if got != "[]" || jumps != 1 {
		t.Errorf("after the repair: found %s, %d jumps", got, jumps)
	}
}

func TestARuleWithAnExtensionThatIsNotInstalledStopsNothing(t *testing.T) {
	onBothBackends(t, func(b *fixture) {
		b.seed()
		b.iptables("-t nat -N OTHER")
		b.iptables("-t nat -A OTHER -m cpu --cpu 1")
		b.iptables("-t nat -I OUTPUT -m cpu --cpu 1")
		extensions := b.TempDir()
		b.sh("ln -s $(dirname $(ls /usr/lib*/xtables/libxt_cpu.so /usr/lib/*/xtables/libxt_cpu.so | head -1))/* " +
			extensions + "; rm " + extensions + "/libxt_cpu.so")
		b.Setenv("XTABLES_LIBDIR", extensions)

		b.restart()
		b.set(top, "-j T-XA")
		b.set(nat("T-XA"), dnats(2)...)
		b.set(nat("T-XB"), dnat(4))
		err := b.w.Apply(b.Context())
		b.must(err)
		b.expectWrites("*nat\n:T-XB - [0:0]\n-A T-XB " + dnat(4) + "\nCOMMIT\n")

		b.iptables("-t nat -D OUTPUT 2")
		if got := b.watch(true); got != "[nat OUTPUT lost its jump to T-TOP]" {
			b.Errorf("found %s", got)
		}
	})
}

func TestCounters(t *testing.T) {
	onBothBackends(t, func(b *fixture) {
		const counted = "-p udp -m udp --dport 9 -j DROP"
		b.set(gate, "-p udp -m udp --dport 9", counted, "-j RETURN")
		b.apply()
		conn, err := net.Dial("udp", "127.0.0.1:9")
		b.must(err)
		defer conn.Close()
		_, _ = conn.Write([]byte("hi")) // DROP makes it fail.
		got, err := b.w.kernel.Counters(b.Context(), "filter", "T-GATE", "T-NONE")
		b.must(err)
		want := []CountedRule{{"-p udp -m udp --dport 9", 1, 30}, {counted, 1, 30}, {"-j RETURN", 0, 0}}
		if len(got) != 1 || !slices.Equal(got["T-GATE"], want) {
			b.Errorf("got %v", got)
		}
	})
}
