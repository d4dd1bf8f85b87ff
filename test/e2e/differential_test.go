package e2e

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/vishvananda/netlink"
	corev1 "k8s.io/api/core/v1"

	"github.com/sluice/sluice/test/lab"
)

var (
	differentialSeed   = flag.Uint64("seed", 1, "seed of the differential test")
	differentialRounds = flag.Int("rounds", 4, "rounds of edits in the differential test")
)

// A pairing is a backend of Sluice, and the kube-proxy that it must behave like.
type pairing struct {
	backend, upstream lab.Backend
}

var pairings = []pairing{
	{lab.NFT, lab.Legacy},
	{lab.Legacy, lab.Legacy},
	{lab.NFTables, lab.NFTables},
}

// An allowance is a deliberate difference that probes can see. It counts only while
// docs/differences.md has a row with that first cell.
type allowance struct {
	row    string
	covers func(finding) bool
}

var allowances = []allowance{
	{"TCP to a Service without endpoints", func(f finding) bool {
		return f.design.empty() && f.upstream.within(answers{refusedAnswer: true, slowRefusal: true}) && f.sluice.String() == refusedAnswer
	}},
	{"The node's own connects to an empty load balancer IP or externalIP", func(f finding) bool {
		return f.design.empty() && f.client.name == "node" && (f.kind == "load balancer" || f.kind == "externalIP") &&
			f.upstream.String() == lostAnswer && f.sluice.String() == refusedAnswer
	}},
	{"A source outside the ranges of an empty load balancer, in mode nftables", func(f finding) bool {
		return f.design.empty() && len(f.design.SourceRanges) > 0 && f.kind != "ClusterIP" && f.upstream.String() == lostAnswer && f.sluice.String() == refusedAnswer
	}},
}

// twins are two worlds with the same addresses, whose proxies read the same
// objects: Sluice in the embedded one, and kube-proxy in the other.
type twins struct {
	*world
	upstream *world
	// differences is the text of docs/differences.md.
	differences string
	// flags are those that both proxies were last started with.
	flags []string

	slots          []*slot
	probes, served int
}

// A slot holds one design's Services, and what to probe of them.
type slot struct {
	design design
	// plain is the Service without affinity that accompanies one with it.
	service, plain *corev1.Service
	// former are the doors that it had before the last change.
	doors, former []door
}

func newTwins(w *world, upstreamBackend lab.Backend) *twins {
	binary, err := upstreamBinary()
	w.must(err)
	page, err := os.ReadFile("../../docs/differences.md")
	w.must(err)
	t := &twins{world: w, upstream: newWorld(w.T, binary, upstreamBackend), differences: string(page)}
	w.updateNode(func(n *corev1.Node) { n.Labels[corev1.LabelTopologyZone] = ownZone })
	for _, w := range []*world{w, t.upstream} {
		for _, node := range []*lab.Node{w.a, w.b} {
			server, err := node.Serve(lab.TargetPort, otherPort)
			w.must(err)
			w.Cleanup(server.Close)
		}
		w.detourThroughA()
	}
	return t
}

// detourThroughA makes node b, which runs no proxy, send to node a all that its
// pods ask of Services, and the answers from its own endpoints too.
func (w *world) detourThroughA() {
	const table = 100
	for _, family := range lab.Families {
		everything := net.CIDRMask(0, w.a.IPs[family].BitLen())
		anywhere := &net.IPNet{IP: make(net.IP, len(everything)), Mask: everything}
		w.must(w.b.Netlink.RouteAdd(&netlink.Route{Table: table, Dst: anywhere, Gw: w.a.IPs[family].AsSlice()}))
		for _, from := range []string{lab.PodBridge, "lo"} {
			rule := netlink.NewRule()
			rule.Table, rule.IifName, rule.Dst = table, from, anywhere
			if from == "lo" {
				rule.Dst = netlink.NewIPNet(w.b1.IPs[family].AsSlice())
			}
			rule.Family = map[lab.Family]int{lab.IPv4: netlink.FAMILY_V4, lab.IPv6: netlink.FAMILY_V6}[family]
			w.must(w.b.Netlink.RuleAdd(rule))
		}
	}
}

// startBoth starts or restarts both proxies. Settling then waits for both.
func (t *twins) startBoth(flags ...string) {
	t.Helper()
	t.flags = flags
	if t.upstream.backend == lab.NFTables {
		flags = append(slices.Clip(flags), "--proxy-mode=nftables")
	}
	options := t.upstream.options(append(slices.Clone(flags), "--hostname-override="+t.a.Name)...)
	options.Kubeconfig = t.view.Kubeconfig
	upstream := t.launch(t.upstream.a, options)
	t.start(flags...)
	t.must(upstream.WaitReady(t.Context(), patience))
}

func (t *twins) documented(a allowance) bool {
	return strings.Contains(t.differences, "\n| "+a.row+" |")
}

func (t *twins) allows(f finding) bool {
	return slices.ContainsFunc(allowances, func(a allowance) bool { return a.covers(f) && t.documented(a) })
}

// put gives slot i a design, in Services that are made anew if recreate is set.
func (t *twins) put(i int, d design, recreate bool) {
	t.Helper()
	if i == len(t.slots) {
		t.slots = append(t.slots, &slot{})
	}
	s := t.slots[i]
	if s.service != nil && recreate {
		t.remove(s.service)
		s.service = nil
	}
	if s.plain != nil && (recreate || !d.Affinity) {
		t.remove(s.plain)
		s.plain = nil
	}
	s.design, s.service = d, t.realize(d, int32(2*i), s.service != nil)
	if d.Affinity {
		d.Affinity = false
		s.plain = t.realize(d, int32(2*i+1), s.plain != nil)
	}
	doors := t.doors(d, s.service)
	s.former = slices.DeleteFunc(s.doors, func(old door) bool {
		return slices.ContainsFunc(doors, func(d door) bool { return d.request == old.request })
	})
	s.doors = doors
}

// probeAll waits for both proxies, and returns how they differ.
func (t *twins) probeAll() []finding {
	t.Helper()
	t.settle()
	var lists [][]probe
	for _, s := range t.slots {
		if port := s.service.Spec.HealthCheckNodePort; port != 0 {
			t.compareHealthCheck(s.design, port)
		}
		for _, c := range clients {
			var current, former []probe
			for i, d := range s.doors {
				p := probe{door: d, client: c, design: s.design}
				if s.plain != nil {
					p.plain = &t.doors(s.design, s.plain)[i].request
				}
				current = append(current, p)
			}
			for _, d := range s.former {
				former = append(former, probe{door: door{"former " + d.kind, d.request}, client: c})
			}
			elsewhere := func(p probe) bool { return p.request.To.Addr().IsLoopback() && c.name != "node" }
			lists = append(lists, slices.DeleteFunc(current, elsewhere), slices.DeleteFunc(former, elsewhere))
		}
		s.former = nil
	}
	return t.compare(lists)
}

func randomFlags(r *rand.Rand) []string {
	return strings.Fields(pick(r, "", "", "--detect-local-mode=NodeCIDR", "--detect-local-mode=BridgeInterface --pod-bridge-interface="+lab.PodBridge) +
		pick(r, "", "", " --masquerade-all") + pick(r, "", "", " --nodeport-addresses=primary", " "+bridgeOnlyInIPv4))
}

// The seed decides every object, edit and flag. To try others:
//
//	go test ./test/e2e -run Differential -args -seed=7 -rounds=20
func TestDifferential(t *testing.T) {
	t.Parallel()
	for stream, p := range pairings {
		variant(t, string(p.backend), sluiceBinary, p.backend, func(w *world) {
			const services = 8
			r, twins := rand.New(rand.NewPCG(*differentialSeed, uint64(stream))), newTwins(w, p.upstream)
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
				for _, difference := range twins.probeAll() {
					w.Error(difference)
				}
				if w.Failed() {
					w.Fatalf("that was round %d of -seed=%d, with the flags %q", round, *differentialSeed, twins.flags)
				}
			}
			w.Logf("%d probes, of which kube-proxy served %d", twins.probes, twins.served)
			if twins.served < twins.probes/10 {
				w.Error("too few were served to show anything")
			}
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

func TestTheDifferentialTestCanFail(t *testing.T) {
	t.Parallel()
	variant(t, string(lab.NFT), sluiceBinary, lab.NFT, func(w *world) {
		twins := newTwins(w, lab.Legacy)
		for _, a := range allowances {
			if !twins.documented(a) {
				w.Errorf("docs/differences.md has no row %q", a.row)
			}
		}
		expect := func(what, client string) {
			w.eventually(func() error { // One sample can look alike by chance.
				found := twins.probeAll()
				if !slices.ContainsFunc(found, func(f finding) bool { return f.client.name == client }) {
					return fmt.Errorf("%s made no difference for the %s: %v", what, client, found)
				}
				return nil
			})
		}
		d := design{Type: corev1.ServiceTypeClusterIP, Families: lab.Families[:1], Ports: []string{"tcp"}, ExternalIPs: "own"}
		twins.put(0, d, true)
		twins.startBoth()
		twins.differences = ""
		expect("a page without rows", "node")

		d.ExternalIPs, d.Endpoints = "", []endpointDesign{{Host: "a2", Zone: ownZone, Slices: []int{0}}, {Host: "b2", Zone: "west", Slices: []int{0}}}
		twins.put(0, d, false)
		if found := twins.probeAll(); len(found) > 0 {
			w.Errorf("want no difference, got %v", found)
		}
		w.start("--masquerade-all")
		expect("another source address", "local pod")
		w.start("--hostname-override=" + w.b.Name) // It has no zone.
		expect("one endpoint more", "outside")
	})
}
