package e2e

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/sluice/sluice/internal/ask/compare"
	"github.com/sluice/sluice/internal/plan"
	"github.com/sluice/sluice/test/lab"
)

var (
	differentialSeed   = flag.Uint64("seed", 1, "seed of the differential test of objects")
	differentialRounds = flag.Int("rounds", 4, "rounds of edits in the differential test of objects")
	differentialNodes  = flag.String("nodes", fmt.Sprint("0-", fixedSeeds-1),
		"a seed, or a range, of the test of nodes")
)

func nodeSeeds(t *testing.T) (seeds []uint64) {
	from, to, isRange := strings.Cut(*differentialNodes, "-")
	if !isRange {
		to = from
	}
	first, firstErr := strconv.ParseUint(from, 10, 32)
	last, lastErr := strconv.ParseUint(to, 10, 32)
	if firstErr != nil || lastErr != nil || last < first {
		t.Fatalf("-nodes=%s is neither a seed nor a range of seeds, such as 5-12", *differentialNodes)
	}
	for seed := first; seed <= last; seed++ {
		seeds = append(seeds, seed)
	}
	return seeds
}

func randomFlags(r *rand.Rand) []string {
	bridge := "--detect-local-mode=BridgeInterface --pod-bridge-interface=" + lab.PodBridge
	return strings.Fields(pick(r, "", "", "--detect-local-mode=NodeCIDR", bridge) +
		pick(r, "", "", " --masquerade-all") + pick(r, "", "", " --nodeport-addresses=primary", " "+bridgeOnlyInIPv4))
}

// The node is plain, and the seed decides every object, edit and flag. To try others:
//
//	go test ./test/e2e -run DifferentialObjects -args -seed=7 -rounds=20
func TestDifferentialObjects(t *testing.T) {
	t.Parallel()
	pairings := []pairing{
		{plan.ModeIPTables, lab.NFT}, {plan.ModeIPTables, lab.Legacy}, {plan.ModeNFTables, lab.NFTables},
	}
	for stream, p := range pairings {
		t.Run(string(p.backend), func(t *testing.T) {
			t.Parallel()
			const services = 8
			r, twins := rand.New(rand.NewPCG(*differentialSeed, uint64(stream))), newTwins(t, p, nil)
			for i := range services {
				twins.put(i, randomDesign(r), true)
			}
			twins.startBoth()
			for round := range *differentialRounds {
				if round > 0 {
					twins.edit(r)
				}
				if round%3 == 2 {
					twins.startBoth(randomFlags(r)...)
				}
				twins.expectAlike()
				if t.Failed() {
					t.Fatalf("that was round %d of -seed=%d, with the flags %q", round, *differentialSeed, twins.flags)
				}
			}
			twins.expectServed(twins.probes / 10)
		})
	}
}

// edit changes every slot.
func (t *twins) edit(r *rand.Rand) {
	t.Helper()
	for i, s := range t.slots {
		if r.IntN(6) == 0 {
			t.put(i, randomDesign(r), true)
			continue
		}
		d := s.design
		for range 1 + r.IntN(3) {
			pick(r, mutations...)(r, &d)
		}
		t.put(i, d, false)
	}
}

// The seed decides the node, and some of the objects. TestGuestDifferentialNodes has
// the ipvs mode. To try other seeds:
//
//	go test ./test/e2e -run DifferentialNodes -args -nodes=5-12
func TestDifferentialNodes(t *testing.T) {
	t.Parallel()
	for _, mode := range []string{plan.ModeIPTables, plan.ModeNFTables} {
		for _, backend := range lab.Backends {
			for _, seed := range nodeSeeds(t) {
				t.Run(fmt.Sprintf("%s/%s/%d", mode, backend, seed), func(t *testing.T) {
					t.Parallel()
					newTwins(t, pairing{mode, backend}, nodeOf(seed)).playNode(seed)
				})
			}
		}
	}
}

// playNode probes a Service for each path that a packet can take, and some random ones.
func (t *twins) playNode(seed uint64) {
	t.Logf("the node has: %s", t.node)
	designs := []design{
		exposedDesign("tcp udp", false, "a1", "b2", "node-a"),
		exposedDesign("tcp", true, "a2", "b2"),
		exposedDesign("tcp", true, "b2"),
		exposedDesign("tcp", false),
		randomDesign(rand.New(rand.NewPCG(seed, uint64(slices.Index(lab.Backends, t.backend))))),
	}
	for i, d := range designs {
		t.put(i, d, true)
	}
	t.startVaried()
	t.expectAlike()
	t.expectServed(t.probes / 50) // Some nodes forward nothing.
	t.expectForetold()
}

// expectForetold wants sluice compare, on kube-proxy's node, to name each deliberate
// difference that the probes met, and to see no other.
func (t *twins) expectForetold() {
	t.Helper()
	cmd := t.upstream.a.Command(t.binary, "compare", "-o", "json", "--settle=0")
	cmd.Env = append(cmd.Env, "SLUICE_DATAPLANE="+t.dataplane())
	out, err := t.upstream.a.Output(cmd)
	if out == "" {
		t.Fatal(err)
	}
	report := decode[compare.Report](t.world, out)
	for area, example := range t.allowed {
		t.Logf("on purpose (%s), %s", area, example)
		if !slices.ContainsFunc(report.Affected, func(a compare.Affected) bool { return a.Area == area }) {
			t.Errorf("compare does not name %q, though %s", area, example)
		}
	}
	for _, d := range report.Differences {
		explains := func(a compare.Affected) bool {
			return a.Impact == compare.Major && slices.Contains(a.Services, d.Service)
		}
		if !slices.ContainsFunc(report.Affected, explains) {
			t.Errorf("compare finds a difference that is not deliberate: %+v", d)
		}
	}
}

func (t *twins) expectAlike() {
	t.Helper()
	for _, difference := range t.probeAll() {
		t.Error(difference)
	}
}

func (t *twins) expectServed(least int) {
	t.Helper()
	t.Logf("%d probes, of which kube-proxy served %d", t.probes, t.served)
	if t.served < least {
		t.Error("too few were served to show anything")
	}
}

func TestTheDifferentialTestCanFail(t *testing.T) {
	t.Parallel()
	twins := newTwins(t, pairing{plan.ModeIPTables, lab.NFT}, nil)
	expect := func(what, client string) {
		twins.eventually(func() error { // One sample can look alike by chance.
			found := twins.probeAll()
			if !slices.ContainsFunc(found, func(f finding) bool { return f.client.name == client }) {
				return fmt.Errorf("%s made no difference for the %s: %v", what, client, found)
			}
			return nil
		})
	}
	d := design{
		Type: corev1.ServiceTypeClusterIP, Families: lab.Families[:1], Ports: []string{"tcp"}, ExternalIPs: "own",
	}
	twins.put(0, d, true)
	twins.startBoth()
	twins.allowances = nil
	expect("a table without allowances", "node")

	d.ExternalIPs, d.Endpoints = "", []endpointDesign{
		{Host: "a2", Zone: ownZone, Slices: []int{0}}, {Host: "b2", Zone: "west", Slices: []int{0}},
	}
	twins.put(0, d, false)
	twins.expectAlike()
	twins.start("--masquerade-all")
	expect("another source address", "local pod")
	twins.start("--hostname-override=" + twins.b.Name) // It has no zone.
	expect("one endpoint more", "outside")
}
