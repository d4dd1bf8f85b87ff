package host_test

import (
	"net"
	"os/exec"
	"strings"
	"testing"

	"github.com/sluice/sluice/internal/dataplane/iptables/extensions"
	"github.com/sluice/sluice/internal/dataplane/iptables/rules"
	"github.com/sluice/sluice/internal/host"
	"github.com/sluice/sluice/internal/host/nstest"
	"github.com/sluice/sluice/pkg/ipfamily"
	"github.com/sluice/sluice/pkg/iptrestore"
)

func TestMain(m *testing.M) { nstest.Main(m) }

// change runs a command, and its opposite when the test ends.
func change(t *testing.T, do, undo string) {
	t.Helper()
	run := func(line string) {
		words := strings.Fields(line)
		if out, err := exec.Command(words[0], words[1:]...).CombinedOutput(); err != nil {
			t.Errorf("%s: %v: %s", line, err, out)
		}
	}
	run(do)
	t.Cleanup(func() { run(undo) })
}

func addChain(t *testing.T, program, table, chain string) {
	t.Helper()
	change(t, program+" -t "+table+" -N "+chain, program+" -t "+table+" -X "+chain)
}

func TestTheKubeletsHintPicksTheBackend(t *testing.T) {
	expect := func(want iptrestore.Backend, wantHinted bool) {
		t.Helper()
		if got, hinted, err := host.DetectBackend(t.Context()); got != want || hinted != wantHinted || err != nil {
			t.Errorf("got %s, hinted=%t, %v; want %s, hinted=%t", got, hinted, err, want, wantHinted)
		}
	}
	expect(iptrestore.NFT, false)
	addChain(t, "ip6tables-legacy", rules.Mangle, "KUBE-KUBELET-CANARY")
	expect(iptrestore.Legacy, true)
	addChain(t, "iptables-nft", rules.Mangle, "KUBE-IPTABLES-HINT")
	expect(iptrestore.NFT, true)
}

func TestCountedPackets(t *testing.T) {
	kernel, err := iptrestore.Open(t.Context(), iptrestore.NFT, ipfamily.IPv4)
	if err != nil {
		t.Fatal(err)
	}
	if counts, err := extensions.StartAccounting(t.Context(), kernel); !counts {
		t.Fatal("this test needs a kernel with the nfacct match: ", err)
	}
	rule := " OUTPUT -p udp -m nfacct --nfacct-name " + rules.LocalhostCounter
	change(t, "iptables-nft -A"+rule, "iptables-nft -D"+rule)
	before, err := host.CountedPackets()
	if err != nil {
		t.Fatal(err)
	}
	conn, err := net.Dial("udp", "127.0.0.1:9")
	if err != nil {
		t.Fatal(err)
	}
	defer conn.Close()
	if _, err := conn.Write([]byte("x")); err != nil {
		t.Fatal(err)
	}
	after, err := host.CountedPackets()
	if got := after[rules.LocalhostCounter] - before[rules.LocalhostCounter]; got != 1 || err != nil {
		t.Errorf("counted %d packets, %v; want 1", got, err)
	}
}
