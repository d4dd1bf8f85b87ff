package e2e

import (
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"

	"github.com/sluice/sluice/test/lab"
)

// A variation is one way in which node a differs from the lab's plain node. Both
// worlds get it, after their Services exist.
type variation struct {
	name string
	// flags go to both proxies.
	flags string
	// before runs before the proxies start, and after once they are ready.
	before, after func(*twins, *world)
}

// The variations that allowances, or the worlds themselves, depend on.
const (
	forwardNative  = "an nftables table drops what is forwarded"
	inputPolicy    = "INPUT policy DROP"
	inputRejects   = "INPUT rejects NodePorts"
	marksInNAT     = "a network plugin marks in nat PREROUTING"
	untrackedRange = "NOTRACK for UDP to the Service range"
	nodeLocalCache = "NOTRACK for a node-local cache on a ClusterIP"
	rootless       = "a user namespace"
)

// fixedSeeds is how many seeds have a node that is written out below.
const fixedSeeds = 5

// aspects groups the variations that exclude each other. Seeds 0 to 4 take the one in
// their place: these nodes have every variation between them, and none has one that
// loses the packets which another is about.
var aspects = [][fixedSeeds]variation{
	{ // Routes
		0: {name: "a default route on a link that other nodes cannot reach", before: (*twins).addUplink},
		1: {name: "no default route", before: (*twins).removeDefaultRoutes},
		2: {name: "no default route, but one to the Service range", before: (*twins).routeOnlyServiceRange},
	},
	{ // Links
		2: {name: "the balancer's address is on eth0", before: addresses("eth0", balancerIPs)},
		4: {name: "the externalIP is on lo", before: addresses("lo", externalIPs)},
	},
	{ // ARP
		0: {name: "the externalIP is on the segment", before: onSegment()},
		1: {name: "the externalIP is on the segment, with strictARP", flags: "--ipvs-strict-arp", before: onSegment()},
		2: {name: "the externalIP is on the segment, with arp_ignore",
			before: onSegment("net/ipv4/conf/all/arp_ignore=1")},
	},
	{ // Reverse paths
		0: {name: "loose rp_filter", before: sysctls("net/ipv4/conf/all/rp_filter=2")},
		2: {name: "strict rp_filter", before: sysctls("net/ipv4/conf/all/rp_filter=1")},
	},
	{ // Forwarding and conntrack
		2: {name: "liberal conntrack", flags: "--conntrack-tcp-be-liberal"},
		4: {name: "no IPv4 forwarding", before: sysctls("net/ipv4/ip_forward=0")},
	},
	{ // Telling pods apart
		0: {name: "no clusterCIDR", flags: lab.NoClusterCIDR},
		1: {name: "NodeCIDR", flags: "--detect-local-mode=NodeCIDR"},
		2: {name: "BridgeInterface",
			flags: "--detect-local-mode=BridgeInterface --pod-bridge-interface=" + lab.PodBridge},
		3: {name: "InterfaceNamePrefix",
			flags: "--detect-local-mode=InterfaceNamePrefix --pod-interface-name-prefix=cbr"},
	},
	{ // FORWARD
		1: {name: "FORWARD policy DROP", before: neighbour("-P FORWARD DROP")},
		2: {name: "FORWARD policy DROP, but pods are accepted", before: neighbour(
			"-P FORWARD DROP", "-A FORWARD -s PODS -j ACCEPT", "-A FORWARD -d PODS -j ACCEPT")},
		3: {name: "FORWARD ends in REJECT", before: neighbour("-A FORWARD -s PODS -j ACCEPT", "-A FORWARD -j REJECT")},
		4: {name: forwardNative, before: (*twins).addNativeFirewall},
	},
	{ // INPUT
		3: {name: inputPolicy, before: neighbour("-P INPUT DROP", "-A INPUT -i lo -j ACCEPT",
			"-A INPUT -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT")},
		4: {name: inputRejects, before: neighbour("-A INPUT -i eth0 -p tcp --dport 30000:32767 -j REJECT")},
	},
	{ // Marks
		0: {name: marksInNAT, after: (*twins).markInNAT},
		1: {name: "a network plugin needs its own marks kept", before: neighbour(
			"-t mangle -A PREROUTING -j MARK --set-xmark 0x10000/0x10000",
			"-t mangle -A FORWARD -m mark ! --mark 0x10000/0x10000 -j DROP")},
		3: {name: "a network plugin sets the masquerade bit", before: neighbour(
			"-t mangle -A PREROUTING -i eth0 -d PODS -j MARK --set-xmark 0x4000/0x4000")},
	},
	{ // NOTRACK
		0: {name: "NOTRACK for what comes straight to pods", before: neighbour(
			"-t raw -A PREROUTING -i eth0 -d PODS -p tcp --dport 8080 -j NOTRACK")},
		1: {name: nodeLocalCache, before: (*twins).addNodeLocalCache},
		2: {name: untrackedRange, before: neighbour(
			"-t raw -A PREROUTING -d SERVICES -p udp -j NOTRACK", "-t raw -A OUTPUT -d SERVICES -p udp -j NOTRACK")},
	},
	{ // Rights
		2: {name: rootless},
	},
}

// A nodeDesign is the variations of one node.
type nodeDesign []variation

// nodeOf returns a seed's node. Past the fixedSeeds, it draws each aspect by chance.
func nodeOf(seed uint64) (node nodeDesign) {
	r := rand.New(rand.NewPCG(seed, 0))
	for _, aspect := range aspects {
		place := seed
		if seed >= fixedSeeds {
			place = r.Uint64N(fixedSeeds)
		}
		if v := aspect[place]; v.name != "" {
			node = append(node, v)
		}
	}
	return node
}

// has reports whether the node has any of the variations.
func (n nodeDesign) has(names ...string) bool {
	return slices.ContainsFunc(n, func(v variation) bool { return slices.Contains(names, v.name) })
}

func (n nodeDesign) String() string {
	var names []string
	for _, v := range n {
		names = append(names, v.name)
	}
	return strings.Join(names, "; ")
}

func sysctls(settings ...string) func(*twins, *world) {
	return func(_ *twins, w *world) { w.must(w.a.Sysctl(settings...)) }
}

// prefixIn picks a family's range from lab.ClusterCIDR or lab.ServiceCIDR.
func prefixIn(family lab.Family, pair string) netip.Prefix {
	return netip.MustParsePrefix(strings.Split(pair, ",")[slices.Index(lab.Families, family)])
}

// neighbour runs iptables in both families. PODS and SERVICES stand for those ranges.
func neighbour(commands ...string) func(*twins, *world) {
	return func(_ *twins, w *world) {
		for _, family := range lab.Families {
			ranges := strings.NewReplacer(
				"PODS", prefixIn(family, lab.ClusterCIDR).String(), "SERVICES",
				prefixIn(family, lab.ServiceCIDR).String())
			for _, command := range commands {
				_, err := w.a.IPTables(w.backend, family, strings.Fields(ranges.Replace(command))...)
				w.must(err)
			}
		}
	}
}

func alone(addr netip.Addr) netip.Prefix { return netip.PrefixFrom(addr, addr.BitLen()) }

// allOfItsFamily is the destination of a default route.
func allOfItsFamily(addr netip.Addr) *net.IPNet {
	return &net.IPNet{IP: make(net.IP, addr.BitLen()/8), Mask: net.CIDRMask(0, addr.BitLen())}
}

var netlinkFamilies = map[lab.Family]int{lab.IPv4: netlink.FAMILY_V4, lab.IPv6: netlink.FAMILY_V6}

func addresses(link string, ips lab.IPs) func(*twins, *world) {
	return func(_ *twins, w *world) {
		for _, ip := range ips {
			w.must(w.a.AddAddress(link, alone(ip)))
		}
	}
}

// routeOnLink makes a namespace look for a destination among a link's neighbours.
func (w *world) routeOnLink(ns *lab.Namespace, name string, to *net.IPNet) {
	link, err := ns.Netlink.LinkByName(name)
	w.must(err)
	w.must(ns.Netlink.RouteReplace(&netlink.Route{LinkIndex: link.Attrs().Index, Dst: to, Scope: netlink.SCOPE_LINK}))
}

// onSegment makes the outside client ask for the externalIP by ARP, not send it to node a.
func onSegment(settings ...string) func(*twins, *world) {
	return func(_ *twins, w *world) {
		w.must(w.a.Sysctl(settings...))
		for _, ip := range externalIPs {
			w.routeOnLink(w.outside, "eth0", netlink.NewIPNet(ip.AsSlice()))
		}
	}
}

// removeDefaultRoutes leaves a route to the sentinel, without which nothing could settle.
func (t *twins) removeDefaultRoutes(w *world) {
	for family, gateway := range w.outside.IPs {
		w.must(w.a.Netlink.RouteDel(&netlink.Route{Dst: allOfItsFamily(gateway), Gw: gateway.AsSlice()}))
		w.must(w.a.Route(alone(clusterIP(t.sentinel).ips[family]), gateway))
	}
}

func (t *twins) routeOnlyServiceRange(w *world) {
	t.removeDefaultRoutes(w)
	for family, gateway := range w.outside.IPs {
		w.must(w.a.Route(prefixIn(family, lab.ServiceCIDR), gateway))
	}
}

// addUplink moves the default route to a second link. The node's own connections to
// Services then come from an address that node b cannot answer.
func (t *twins) addUplink(w *world) {
	t.removeDefaultRoutes(w)
	w.must(w.a.Netlink.LinkAdd(&netlink.Veth{LinkAttrs: netlink.LinkAttrs{Name: "eth1"}, PeerName: "uplink"}))
	for _, name := range []string{"uplink", "eth1"} {
		w.must(w.a.Netlink.LinkSetUp(&netlink.Veth{LinkAttrs: netlink.LinkAttrs{Name: name}}))
	}
	for family, ip := range lab.ParseIPs("198.51.100.10", "2001:db8:2::10") {
		w.must(w.a.AddAddress("eth1", alone(ip)))
		w.routeOnLink(w.a.Namespace, "eth1", allOfItsFamily(ip))
		w.must(w.b.Netlink.RouteAdd(&netlink.Route{
			Table: detourTable, Dst: netlink.NewIPNet(ip.AsSlice()), Gw: w.outside.IPs[family].AsSlice(),
		}))
	}
}

// addNativeFirewall forwards only what local pods begin, much as firewalld does.
func (t *twins) addNativeFirewall(w *world) {
	_, err := w.a.Run("nft", `add table inet firewall
		add chain inet firewall forwarding { type filter hook forward priority 10; policy drop; }
		add rule inet firewall forwarding ct state established,related accept
		add rule inet firewall forwarding iifname `+lab.PodBridge+` accept`)
	w.must(err)
}

// markInNAT does as AWS's plugin: what pods send to an address outside the cluster
// is marked, and leaves by another route. Here that leads nowhere.
func (t *twins) markInNAT(w *world) {
	const mark, table = 0x80, 200
	command := fmt.Sprintf("-t nat -A PREROUTING -i %s ! -d PODS -j MARK --set-xmark %d/%[2]d", lab.PodBridge, mark)
	neighbour(command)(t, w)
	for family, gateway := range w.outside.IPs {
		w.must(w.a.Netlink.RouteAdd(&netlink.Route{Table: table, Dst: allOfItsFamily(gateway), Gw: gateway.AsSlice()}))
		rule := netlink.NewRule()
		rule.Family, rule.Table, rule.Mark, rule.Mask = netlinkFamilies[family], table, mark, new(uint32(mark))
		w.must(w.a.Netlink.RuleAdd(rule))
	}
}

// addNodeLocalCache does as NodeLocal DNSCache: the node itself answers UDP on the
// first Service's ClusterIPs, and keeps those packets from conntrack and so from nat.
func (t *twins) addNodeLocalCache(w *world) {
	service := t.slots[0].service
	port := service.Spec.Ports[0].Port
	server, err := w.a.Serve(port)
	w.must(err)
	w.Cleanup(server.Close)
	addresses("lo", clusterIP(service).ips)(t, w)
	for family, ip := range clusterIP(service).ips {
		for _, rule := range []string{"PREROUTING -d %s -p udp --dport %d", "OUTPUT -d %s -p udp --dport %d",
			"OUTPUT -s %s -p udp --sport %d"} {
			command := fmt.Sprintf("-t raw -A "+rule+" -j NOTRACK", ip, port)
			_, err := w.a.IPTables(w.backend, family, strings.Fields(command)...)
			w.must(err)
		}
	}
}
