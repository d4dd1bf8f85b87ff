package takeover

import (
	"context"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/sluice/sluice/internal/host"
	"github.com/sluice/sluice/internal/host/nstest"
	"github.com/sluice/sluice/internal/host/otherproxy"
	"github.com/sluice/sluice/internal/plan"
	"github.com/sluice/sluice/pkg/ipfamily"
	"github.com/sluice/sluice/pkg/report"
)

func TestMain(m *testing.M) { nstest.Main(m) }

// node is a Takeover for the iptables plane, in a namespace where the nftables
// mode has left a table in each family.
type node struct {
	*Takeover
	t       *testing.T
	retired []ipfamily.Family
}

func newNode(t *testing.T, config Config) *node {
	n := &node{t: t}
	config.Backend, config.Mode = "nft", plan.ModeIPTables
	config.OnRetired = func(family ipfamily.Family) { n.retired = append(n.retired, family) }
	n.Takeover = New(config)
	t.Cleanup(n.watcher.Close)
	for _, family := range ipfamily.All() {
		n.leaveTable(family)
	}
	return n
}

func (n *node) leaveTable(family ipfamily.Family) {
	n.t.Helper()
	if out, err := exec.Command("nft", "add table "+host.NftablesTable(family)).CombinedOutput(); err != nil {
		n.t.Fatalf("%v: %s", err, out)
	}
}

func (n *node) commit(family ipfamily.Family) {
	policy := plan.Policy{Family: family, Behavior: plan.BehaviorOf(plan.ModeIPTables)}
	n.Committed(&plan.Plan{Node: plan.Node{Policy: policy}})
}

// expectAfterRound does one round of retireLoop, and checks which families still have their table.
func (n *node) expectAfterRound(when string, want ...ipfamily.Family) {
	n.t.Helper()
	if err := n.retireDue(n.t.Context(), n.survey(n.t.Context())); err != nil {
		n.t.Fatalf("%s: %v", when, err)
	}
	for _, family := range ipfamily.All() {
		if has, err := host.HasNftablesTable(family); err != nil || has != slices.Contains(want, family) {
			n.t.Fatalf("%s: the %s table exists: %t (%v), want tables in %v", when, family, has, err, want)
		}
	}
}

// startOther takes the node's lock, as another Sluice does, and returns how to give it up.
func startOther(t *testing.T) (leave func()) {
	t.Helper()
	other := otherproxy.NewWatcher(plan.ModeNFTables, "")
	t.Cleanup(other.Close)
	if found := other.Look(t.Context()); found != nil {
		t.Fatalf("%v is here already", found)
	}
	return other.Close
}

// run starts Run. The channel is closed once it serves, and stop waits for its end.
func (n *node) run() (serving <-chan struct{}, stop func()) {
	ctx, cancel := context.WithCancel(n.t.Context())
	served, ended := make(chan struct{}), make(chan struct{})
	go func() {
		defer close(ended)
		n.Run(ctx, func() {
			close(served)
			<-ctx.Done()
		})
	}()
	stop = func() {
		cancel()
		<-ended
	}
	n.t.Cleanup(stop)
	return served, stop
}

func isClosed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

func await(t *testing.T, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); !done(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting for %s", what)
		}
	}
}

func TestServingBeginsWhenTheOtherProxyHasLeft(t *testing.T) {
	leave := startOther(t)
	n := newNode(t, Config{Wait: true})
	serving, _ := n.run()
	await(t, "the wait to begin", n.Waiting)
	if isClosed(serving) {
		t.Fatal("it serves beside the other proxy")
	}
	leave()
	await(t, "serving", func() bool { return isClosed(serving) })
	if n.Waiting() {
		t.Error("it serves, and says that it waits")
	}
}

func TestAStopDuringTheWaitServesNothing(t *testing.T) {
	startOther(t)
	n := newNode(t, Config{Wait: true})
	serving, stop := n.run()
	await(t, "the wait to begin", n.Waiting)
	stop()
	if isClosed(serving) {
		t.Error("it served beside the other proxy")
	}
}

func TestWithoutWaitingTheOtherProxyIsOnlyReported(t *testing.T) {
	startOther(t)
	n := newNode(t, Config{})
	serving, _ := n.run()
	await(t, "serving", func() bool { return isClosed(serving) })
	var status report.Status
	n.Describe(&status)
	if n.Waiting() || status.OtherProxy == nil || status.OtherProxy.Name != "another Sluice" {
		t.Errorf("waiting: %t, for %v", n.Waiting(), status.OtherProxy)
	}
}

func TestEachFamilyIsRetiredAfterItsFirstCommitOnly(t *testing.T) {
	n := newNode(t, Config{Retire: true})
	n.expectAfterRound("before any commit", ipfamily.IPv4, ipfamily.IPv6)
	n.commit(ipfamily.IPv4)
	if !n.Retiring() {
		t.Error("not retiring after the first commit")
	}
	n.expectAfterRound("after the IPv4 commit", ipfamily.IPv6)
	if n.Retiring() {
		t.Error("still retiring after the attempt")
	}
	n.commit(ipfamily.IPv6)
	n.expectAfterRound("after both commits")

	n.leaveTable(ipfamily.IPv4)
	n.commit(ipfamily.IPv4)
	if n.Retiring() {
		t.Error("retiring after a later commit")
	}
	n.expectAfterRound("after somebody made a new table", ipfamily.IPv4)
	if want := []ipfamily.Family{ipfamily.IPv4, ipfamily.IPv6}; !slices.Equal(n.retired, want) {
		t.Errorf("OnRetired got %v, want %v", n.retired, want)
	}
}

func TestARunningProxyKeepsItsRulesUntilItLeaves(t *testing.T) {
	leave := startOther(t)
	n := newNode(t, Config{Retire: true})
	n.commit(ipfamily.IPv4)
	n.expectAfterRound("beside a proxy that no look has found yet", ipfamily.IPv4, ipfamily.IPv6)
	if n.Retiring() {
		t.Error("retiring beside another proxy, which would keep this one from getting ready")
	}
	leave()
	n.look(t.Context(), false)
	n.expectAfterRound("after it has left", ipfamily.IPv6)
}

func TestRulesAreDueAgainWhenALaterProxyLeaves(t *testing.T) {
	n := newNode(t, Config{Retire: true})
	n.commit(ipfamily.IPv4)
	n.expectAfterRound("at the start", ipfamily.IPv6)

	n.watcher.Close() // Frees the lock for the other.
	leave := startOther(t)
	n.leaveTable(ipfamily.IPv4)
	n.look(t.Context(), false)
	n.expectAfterRound("beside the later proxy", ipfamily.IPv4, ipfamily.IPv6)
	leave()
	n.look(t.Context(), false)
	n.expectAfterRound("after it has left", ipfamily.IPv6)
}

func TestWithoutRetiringLeftoversStayAndAreNoted(t *testing.T) {
	n := newNode(t, Config{})
	n.commit(ipfamily.IPv4)
	if n.Retiring() {
		t.Error("retiring, although that is off")
	}
	n.expectAfterRound("after the commit", ipfamily.IPv4, ipfamily.IPv6)
	if notes := n.Notes(); len(notes) != 2 || !strings.Contains(notes[0], "nftables table ip kube-proxy") {
		t.Errorf("got the notes %q, want one for each table", notes)
	}
}

func TestNotesNameTheOtherProxyButNotIPVS(t *testing.T) {
	takeover := New(Config{})
	takeover.other = &report.OtherProxy{Name: "kube-proxy", Evidence: "it answers"}
	takeover.leftovers = []report.Leftover{ipvsLeftover}
	want := []string{"kube-proxy (it answers) is at work on this node, and its rules may come first"}
	if got := takeover.Notes(); !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}
