package e2e

import (
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/vishvananda/netlink"
	corev1 "k8s.io/api/core/v1"

	"github.com/sluice/sluice/internal/plan"
	"github.com/sluice/sluice/test/lab"
)

// A pairing is a backend of Sluice, and the mode of kube-proxy that it must behave like.
type pairing struct {
	mode    string
	backend lab.Backend
}

// upstreamBackend is where kube-proxy's world has its iptables rules. That is legacy
// if kube-proxy writes any: in a user namespace, nft refuses its larger writes.
func (p pairing) upstreamBackend() lab.Backend {
	if p.mode == plan.ModeNFTables {
		return p.backend
	}
	return lab.Legacy
}

// twins are two worlds with the same addresses, whose proxies read the same
// objects: Sluice in the embedded one, and kube-proxy in the other.
type twins struct {
	*world
	upstream *world
	mode     string
	node     nodeDesign
	// flags are those that both proxies were last started with.
	flags      []string
	allowances []allowance
	// impatience is the time-out of a first try, and batch how many requests make a sample.
	impatience time.Duration
	batch      int

	slots          []*slot
	probes, served int
	// allowed has an example for each area whose allowance the last probes needed.
	allowed map[string]finding
}

// A slot holds one design's Services, and what to probe of them.
type slot struct {
	design design
	// plain is the Service without affinity that accompanies one with it.
	service, plain *corev1.Service
	// former are the doors that it had before the last change.
	doors, former []door
}

func newTwins(test *testing.T, p pairing, node nodeDesign) *twins {
	newCluster := lab.NewCluster
	if node.has(rootless) {
		newCluster = lab.NewRootlessCluster
	}
	build := func(findBinary func() (string, error), backend lab.Backend) *world {
		binary, err := findBinary()
		if err != nil {
			test.Fatal(err)
		}
		w := newWorldIn(test, newCluster, binary, backend)
		for _, node := range []*lab.Node{w.a, w.b} {
			server, err := node.Serve(lab.TargetPort, otherPort)
			w.must(err)
			w.Cleanup(server.Close)
		}
		w.detourThroughA()
		return w
	}
	t := &twins{
		world: build(sluiceBinary, p.backend), upstream: build(upstreamBinary, p.upstreamBackend()),
		mode: p.mode, node: node, allowances: allowances, impatience: 60 * time.Millisecond, batch: 12,
	}
	t.updateNode(func(n *corev1.Node) { n.Labels[corev1.LabelTopologyZone] = ownZone })
	t.settle() // It makes the sentinel, which variations need.
	return t
}

const detourTable = 100

// detourThroughA makes node b, which runs no proxy, send to node a all that its
// pods ask of Services, and the answers from its own endpoints too.
func (w *world) detourThroughA() {
	for family, ip := range w.a.IPs {
		w.must(w.b.Netlink.RouteAdd(&netlink.Route{Table: detourTable, Dst: allOfItsFamily(ip), Gw: ip.AsSlice()}))
		for _, from := range []string{lab.PodBridge, "lo"} {
			rule := netlink.NewRule()
			rule.Family = netlinkFamilies[family]
			rule.Table = detourTable
			rule.IifName = from
			rule.Dst = allOfItsFamily(ip)
			if from == "lo" {
				rule.Dst = netlink.NewIPNet(w.b1.IPs[family].AsSlice())
			}
			w.must(w.b.Netlink.RuleAdd(rule))
		}
	}
}

// startVaried gives both worlds the node's variations, and starts their proxies.
func (t *twins) startVaried() {
	t.Helper()
	inBoth := func(change func(*twins, *world)) {
		if change != nil {
			change(t, t.world)
			change(t, t.upstream)
		}
	}
	var flags []string
	for _, v := range t.node {
		inBoth(v.before)
		flags = append(flags, strings.Fields(v.flags)...)
	}
	t.startBoth(flags...)
	for _, v := range t.node {
		inBoth(v.after)
	}
}

// startBoth starts or restarts both proxies. Settling then waits for both.
func (t *twins) startBoth(flags ...string) {
	t.Helper()
	t.flags = flags
	flags = append(slices.Clip(flags), "--proxy-mode="+t.mode)
	options := t.upstream.options(slices.Concat(flags, []string{"--hostname-override=" + t.a.Name})...)
	options.Kubeconfig = t.view.Kubeconfig
	upstream := t.launch(t.upstream.a, options)
	sluice := t.launch(t.a, t.options(append(flags, "--dataplane="+t.dataplane())...))
	for _, proxy := range []*lab.Proxy{sluice, upstream} {
		t.awaitStart(proxy, 4*patience) // A guest on a busy machine needs minutes.
	}
}

func (t *twins) dataplane() string {
	if t.backend == lab.NFTables {
		return "nftables"
	}
	return "iptables"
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

// bystanders are doors of no Service. Both nodes and all pods listen on their port.
func (t *twins) bystanders() (doors []door) {
	add := func(kind string, ips lab.IPs, protocols ...corev1.Protocol) {
		for _, protocol := range protocols {
			for family := range ips {
				doors = append(doors, door{kind, lab.Request{Protocol: protocol, To: ips.Port(family, lab.TargetPort)}})
			}
		}
	}
	add("another port of a ClusterIP", clusterIP(t.slots[0].service).ips, lab.TCP, lab.UDP)
	add("another port of the load balancer", balancerIPs, lab.TCP)
	add("another port of the externalIP", externalIPs, lab.TCP)
	add("an unused ClusterIP", lab.ParseIPs("10.96.0.3", "fd00:10:96::3"), lab.TCP)
	add("the node", t.a.IPs, lab.TCP)
	add("a local pod", t.a2.IPs, lab.TCP)
	add("a remote pod", t.b2.IPs, lab.TCP) // From outside, only its answers cross node a.
	return doors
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
				p := probe{door: d, client: c, design: &s.design}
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
	for _, c := range clients {
		var list []probe
		for _, d := range t.bystanders() {
			// kube-proxy's ipvs mode takes this for a hairpin, and gives it whichever address lo has.
			if t.mode != plan.ModeIPVS || c.name != "node" || d.kind != "the node" {
				list = append(list, probe{door: d, client: c})
			}
		}
		lists = append(lists, list)
	}
	return t.compare(lists)
}
