package lab

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netns"
)

// PodBridge is the bridge on every node that its pods are plugged into.
const PodBridge = "cbr0"

// Cluster is some nodes and an outside client on one dual-stack segment.
//
// The outside client sends everything that is not a node's or a pod's address
// to the first node, as a load balancer would. It is also the nodes' default
// gateway and forwards nothing, so what no rule catches is lost.
type Cluster struct {
	Nodes   []*Node
	Outside *Namespace

	dir      string
	lan      port
	rootless bool
	mu       sync.Mutex
	closers  []func()
}

// Node is a namespace that routes for its pods.
type Node struct {
	*Namespace
	// Gateway is its address on the pod bridge: what its own pods see of
	// masqueraded traffic.
	Gateway  IPs
	PodCIDRs map[Family]netip.Prefix
	// Dir is a scratch folder, which also has its xtables lock and admin socket.
	Dir string

	cluster *Cluster
	index   int
	pods    atomic.Int32
	// launcher is the command that puts a proxy into the node's user namespace, if it has one.
	launcher []string
}

// Pod is a namespace behind a node's bridge.
type Pod struct {
	*Namespace
	Node *Node
}

// NewCluster builds a cluster with the named nodes.
func NewCluster(nodeNames ...string) (*Cluster, error) { return newCluster(nodeNames, false) }

// NewRootlessCluster is NewCluster with each node in a user namespace of its own,
// as in rootless kind. Its proxies have no rights outside that.
func NewRootlessCluster(nodeNames ...string) (*Cluster, error) { return newCluster(nodeNames, true) }

func newCluster(nodeNames []string, rootless bool) (*Cluster, error) {
	dir, err := os.MkdirTemp("", "lab")
	if err != nil {
		return nil, err
	}
	c := &Cluster{dir: dir, rootless: rootless}
	c.OnClose(func() { _ = os.RemoveAll(dir) })
	if err := c.build(nodeNames); err != nil {
		c.Close()
		return nil, err
	}
	return c, nil
}

// Close ends the cluster's proxies and backends, and removes it.
func (c *Cluster) Close() {
	c.mu.Lock()
	defer c.mu.Unlock()
	for i := len(c.closers) - 1; i >= 0; i-- {
		c.closers[i]()
	}
	c.closers = nil
}

// OnClose has Close call a function, the latest first.
func (c *Cluster) OnClose(f func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.closers = append(c.closers, f)
}

func (c *Cluster) build(nodeNames []string) error {
	lan, err := c.newNamespace("lan", nil, netns.New)
	if err != nil {
		return err
	}
	c.lan = port{lan, "switch"}
	if err := c.lan.addBridge(); err != nil {
		return err
	}
	c.Outside, err = c.newHost("outside", 100, netns.New)
	if err != nil {
		return err
	}
	for _, name := range nodeNames {
		if err := c.addNode(name); err != nil {
			return err
		}
	}
	return c.Outside.defaultRoutes(c.Nodes[0].IPs)
}

func (c *Cluster) newNamespace(name string, ips IPs, create creator) (*Namespace, error) {
	ns, err := setUpNamespace(name, create)
	if err != nil {
		return nil, err
	}
	ns.IPs = ips
	c.OnClose(ns.Close)
	return ns, nil
}

// newHost makes a namespace on the nodes' segment.
func (c *Cluster) newHost(name string, number int, create creator) (*Namespace, error) {
	ips := ParseIPs(fmt.Sprint("192.0.2.", number), fmt.Sprint("2001:db8::", number))
	ns, err := c.newNamespace(name, ips, create)
	if err != nil {
		return nil, err
	}
	if err := c.lan.plug(fmt.Sprint("host", number), ns.eth0(), false); err != nil {
		return nil, err
	}
	return ns, ns.eth0().assign(ns.IPs)
}

func (ns *Namespace) eth0() port { return port{ns, "eth0"} }

func (c *Cluster) addNode(name string) error {
	i := len(c.Nodes)
	n := &Node{Dir: filepath.Join(c.dir, fmt.Sprint("node", i)), cluster: c, index: i}
	create := netns.New
	if c.rootless {
		create = n.createRootless
	}
	ns, err := c.newHost(name, 10+i, create)
	if err != nil {
		return err
	}
	n.Namespace = ns
	n.Gateway = n.podIPs(1)
	n.PodCIDRs = map[Family]netip.Prefix{
		IPv4: netip.PrefixFrom(n.Gateway[IPv4], 24).Masked(),
		IPv6: netip.PrefixFrom(n.Gateway[IPv6], 64).Masked(),
	}
	errs := []error{
		os.Mkdir(n.Dir, 0o700),
		ns.Sysctl("net/ipv4/ip_forward=1", "net/ipv6/conf/all/forwarding=1"),
		n.bridge().addBridge(), n.bridge().assign(n.Gateway),
		introduce(ns.eth0(), ns.IPs, c.Outside.eth0(), c.Outside.IPs),
		ns.defaultRoutes(c.Outside.IPs), n.routePodsFrom(c.Outside),
		n.linkToControlPlane(),
	}
	for _, other := range c.Nodes {
		errs = append(errs, introduce(ns.eth0(), ns.IPs, other.eth0(), other.IPs),
			n.routePodsFrom(other.Namespace), other.routePodsFrom(ns))
	}
	c.Nodes = append(c.Nodes, n)
	return errors.Join(errs...)
}

func (n *Node) bridge() port { return port{n.Namespace, PodBridge} }

func (n *Node) podIPs(number int32) IPs {
	return ParseIPs(fmt.Sprintf("10.244.%d.%d", n.index, number), fmt.Sprintf("fd00:10:244:%d::%d", n.index, number))
}

func (n *Node) routePodsFrom(ns *Namespace) error {
	return errors.Join(ns.Route(n.PodCIDRs[IPv4], n.IPs[IPv4]), ns.Route(n.PodCIDRs[IPv6], n.IPs[IPv6]))
}

// home is the program's own namespace, where the control plane runs.
var home = sync.OnceValues(func() (*Namespace, error) {
	if !entered {
		return nil, errors.New("lab.Enter was not called: refusing to change the machine's own network")
	}
	handle, err := netns.Get()
	if err != nil {
		return nil, err
	}
	ns := &Namespace{Name: "control-plane", handle: handle, Netlink: &netlink.Handle{}, IPs: IPs{IPv4: APIAddress}}
	return ns, ns.AddAddress("lo", hostPrefix(APIAddress))
})

var controlLinks atomic.Uint32

// linkToControlPlane gives the node a link of its own, "api0", to APIAddress.
func (n *Node) linkToControlPlane() error {
	control, err := home()
	if err != nil {
		return err
	}
	id := controlLinks.Add(1)
	ours, theirs := port{n.Namespace, "api0"}, port{control, fmt.Sprint("node", id)}
	ips := IPs{IPv4: netip.AddrFrom4([4]byte{198, 19, byte(id >> 8), byte(id)})}
	if err := ours.connect(theirs); err != nil {
		return err
	}
	return errors.Join(ours.assign(ips), introduce(ours, ips, theirs, control.IPs))
}

// AddPod adds a pod with the node's next addresses, starting at .2 and ::2.
// All its traffic goes through the node, so br_netfilter need not be loaded.
func (n *Node) AddPod(name string) (*Pod, error) {
	number := n.pods.Add(1) + 1
	ns, err := n.cluster.newNamespace(name, n.podIPs(number), netns.New)
	if err != nil {
		return nil, err
	}
	if err := n.bridge().plug(fmt.Sprint("pod", number), ns.eth0(), true); err != nil {
		return nil, err
	}
	return &Pod{ns, n}, errors.Join(
		ns.eth0().assign(ns.IPs),
		introduce(ns.eth0(), ns.IPs, n.bridge(), n.Gateway),
		ns.defaultRoutes(n.Gateway),
	)
}

// AddServer adds a pod that serves TargetPort, and any more ports.
func (n *Node) AddServer(name string, more ...int32) (*Pod, *Server, error) {
	pod, err := n.AddPod(name)
	if err != nil {
		return nil, nil, err
	}
	server, err := pod.Serve(append([]int32{TargetPort}, more...)...)
	return pod, server, err
}

// RefuseEveryDatagram lifts the kernel's limit on the ICMP errors by which UDP is refused.
func (n *Node) RefuseEveryDatagram() error {
	return n.Sysctl("net/ipv4/icmp_ratemask=0", "net/ipv6/icmp/ratemask=\n")
}

// Serve answers on the pod's ports until the cluster is closed; see Namespace.Serve.
func (p *Pod) Serve(ports ...int32) (*Server, error) {
	server, err := p.Namespace.Serve(ports...)
	if err == nil {
		p.Node.cluster.OnClose(server.Close)
	}
	return server, err
}

// Attract makes the pod answer for a whole prefix, and routes that to it from
// every node.
func (p *Pod) Attract(prefix netip.Prefix) error {
	family := FamilyOf(prefix.Addr())
	errs := []error{p.AnswerFor(prefix), p.Node.Route(prefix, p.IPs[family])}
	for _, n := range p.Node.cluster.Nodes {
		if n != p.Node {
			errs = append(errs, n.Route(prefix, p.Node.IPs[family]))
		}
	}
	return errors.Join(errs...)
}
