//go:build neighbours

package e2e

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/sluice/sluice/test/lab"
)

const (
	dnsPort int32 = 53
	// dnsMetricsPort is a port of the same ClusterIP that no cache takes.
	dnsMetricsPort int32 = 9153
	// whoAnswers is a name that each server resolves to its own addresses.
	whoAnswers = "who.test."
)

// A clusterDNS is CoreDNS in some pods behind the Service kube-dns.
type clusterDNS struct {
	*site
	kubeDNS, web *corev1.Service
	replicas     map[*lab.Pod]*lab.Process
	// lastPort numbers the resolvers' sockets. A random port could meet an earlier lookup's conntrack entry.
	lastPort atomic.Int32
}

func dnsPorts(service *corev1.Service) {
	for i := range service.Spec.Ports {
		service.Spec.Ports[i].Port, service.Spec.Ports[i].TargetPort = dnsPort, intstr.FromInt32(dnsPort)
	}
	service.Spec.Ports = append(service.Spec.Ports, corev1.ServicePort{
		Name: "metrics", Protocol: lab.TCP, Port: dnsMetricsPort, TargetPort: intstr.FromInt32(lab.TargetPort),
	})
}

func (s *site) newClusterDNS(pods ...*lab.Pod) *clusterDNS {
	d := &clusterDNS{site: s, replicas: map[*lab.Pod]*lab.Process{}}
	d.kubeDNS, d.web = s.service("kube-dns", ready(pods...), dnsPorts), s.service("web", ready(s.b1))
	for _, node := range []*lab.Node{s.a, s.b} { // The API server has no route to pods.
		_, err := node.Run("nft", "add table ip lab; "+
			"add chain ip lab api { type nat hook postrouting priority 200; }; "+
			"add rule ip lab api oifname api0 masquerade")
		s.must(err)
	}
	for _, pod := range pods {
		d.startServer(pod)
	}
	return d
}

// ownName is the part of a Corefile that answers whoAnswers.
func ownName(ips lab.IPs) string {
	return fmt.Sprintf("hosts /dev/null {\n%s %s\n%s %[2]s\nfallthrough\n}", ips[lab.IPv4], whoAnswers, ips[lab.IPv6])
}

func (d *clusterDNS) startCoreDNS(node *lab.Node, in *lab.Namespace, plugins ...string) *lab.Process {
	corefile := d.file("Corefile", ".:53 {\nerrors\n"+strings.Join(plugins, "\n")+"\n}\n")
	return d.startProgram(node, in, program{name: "coredns", args: []string{"-conf", corefile}})
}

// startServer returns when a readiness probe would pass.
func (d *clusterDNS) startServer(pod *lab.Pod) {
	d.Helper()
	d.replicas[pod] = d.startCoreDNS(pod.Node, pod.Namespace, ownName(pod.IPs),
		"kubernetes cluster.local {\nkubeconfig "+controlPlane.AdminKubeconfig+"\n}")
	d.eventually(func() error { return d.findsWeb(pod.Namespace, at(pod.IPs, dnsPort)) })
}

// errRepeated marks a lookup that was answered, but not at the first try.
var errRepeated = errors.New("the resolver had to ask again")

// lookUp asks Go's own resolver for a name's address, in the family of the server.
func (d *clusterDNS) lookUp(from *lab.Namespace, server lab.Request, name string) (netip.Addr, error) {
	var tries atomic.Int32
	resolver := net.Resolver{PreferGo: true, Dial: func(context.Context, string, string) (net.Conn, error) {
		tries.Add(1)
		return d.dial(from, server)
	}}
	network := "ip6"
	if server.To.Addr().Is4() {
		network = "ip4"
	}
	addresses, err := resolver.LookupNetIP(context.Background(), network, name)
	if err != nil {
		return netip.Addr{}, fmt.Errorf("%s asked %s: %w", from.Name, server, err)
	}
	if tries.Load() > 1 {
		err = fmt.Errorf("%s asked %s: %w", from.Name, server, errRepeated)
	}
	return addresses[0].Unmap(), err
}

// These sockets keep our deadline, and ignore the one that the resolver takes from the machine's resolv.conf.
type (
	datagramSocket struct{ *net.UDPConn }
	streamSocket   struct{ net.Conn }
)

func (datagramSocket) SetDeadline(time.Time) error { return nil }
func (streamSocket) SetDeadline(time.Time) error   { return nil }

func (d *clusterDNS) dial(from *lab.Namespace, server lab.Request) (socket net.Conn, err error) {
	deadline := time.Now().Add(cmp.Or(server.Timeout, 10*time.Second))
	err = from.Do(func() error {
		if server.Protocol == lab.TCP {
			conn, err := (&net.Dialer{Deadline: deadline}).Dial("tcp", server.To.String())
			if err != nil {
				return err
			}
			socket = streamSocket{conn}
			return conn.SetDeadline(deadline)
		}
		port := cmp.Or(int(server.FromPort), 2000+int(d.lastPort.Add(1))%28000)
		conn, err := net.DialUDP("udp", &net.UDPAddr{Port: port}, net.UDPAddrFromAddrPort(server.To))
		if err != nil {
			return err
		}
		socket = datagramSocket{conn}
		return conn.SetDeadline(deadline)
	})
	return socket, err
}

// lookUpWeb is Served if the answer is that Service's ClusterIP, and Lost if it took a second try.
func (d *clusterDNS) lookUpWeb(from *lab.Namespace, server lab.Request) lab.Result {
	got, err := d.lookUp(from, server, "web."+d.namespace+".svc.cluster.local.")
	switch {
	case !slices.Contains(d.web.Spec.ClusterIPs, got.String()):
		return lab.Result{Outcome: lab.Failed, Err: cmp.Or(err, fmt.Errorf("the answer is %s", got))}
	case err != nil:
		return lab.Result{Outcome: lab.Lost, Err: err}
	}
	return lab.Result{Outcome: lab.Served}
}

func (d *clusterDNS) findsWeb(from *lab.Namespace, servers target) (err error) {
	for _, server := range servers.requests() {
		err = errors.Join(err, d.lookUpWeb(from, server).Err)
	}
	return err
}

// keepLookingUp adds a stream that asks these servers in turn.
func (d *clusterDNS) keepLookingUp(l load, from *lab.Namespace, servers ...target) {
	l.inTurn("lookups of "+from.Name, servers, func(server lab.Request) lab.Result { return d.lookUpWeb(from, server) })
}

// answeredBy checks that a request ends at a server with one of these addresses.
func (d *clusterDNS) answeredBy(from *lab.Namespace, server lab.Request, want ...lab.IPs) error {
	got, err := d.lookUp(from, server, whoAnswers)
	if err == nil && !slices.ContainsFunc(want, func(ips lab.IPs) bool { return ips[lab.FamilyOf(got)] == got }) {
		return fmt.Errorf("%s asked %s and %s answered, want one of %v", from.Name, server, got, want)
	}
	return err
}

func (d *clusterDNS) expectAnswersBy(servers target, want ...lab.IPs) {
	d.Helper()
	for _, from := range []*lab.Namespace{d.client, d.a.Namespace} {
		err := d.findsWeb(from, servers)
		for _, server := range servers.requests() {
			err = errors.Join(err, d.answeredBy(from, server, want...))
		}
		if err != nil {
			d.Error(err)
		}
	}
}

// rollOut replaces each server by one in its node's other pod, as a Deployment does.
func (d *clusterDNS) rollOut(l load, from, to []*lab.Pod) {
	d.Helper()
	running := slices.Clone(from)
	for i, old := range from {
		d.startServer(to[i])
		running[i] = to[i]
		// CoreDNS goes on answering for some seconds after its pod is deleted.
		d.setEndpoints(d.kubeDNS, append(ready(running...), as(old, terminating))...)
		d.settle()
		l.run()
		d.setEndpoints(d.kubeDNS, ready(running...)...)
		d.settle()
		d.must(d.replicas[old].Stop())
		l.run()
	}
}

// steadyPortAnsweredBy waits for a resolver that keeps one UDP port, as those of nginx and Envoy do.
func (d *clusterDNS) steadyPortAnsweredBy(pods []*lab.Pod) {
	d.Helper()
	for _, server := range clusterIP(d.kubeDNS).over(lab.UDP).requests() {
		server.FromPort, server.Timeout = 1053, time.Second
		// This is less than conntrack's time-out, though asking renews an entry anyway.
		d.must(lab.Eventually(d.Context(), 20*time.Second, func() error {
			return d.answeredBy(d.client, server, pods[0].IPs, pods[1].IPs)
		}))
	}
}

func (s *site) inIPVS() bool { return s.mode == modeIPVS && !s.isSluice(s.a) }

func TestNeighbourCoreDNS(t *testing.T) {
	neighbourScenario(t, everyMode, func(s *site) trial {
		current, next := []*lab.Pod{s.a1, s.b1}, []*lab.Pod{s.a2, s.b2}
		d := s.newClusterDNS(current...)
		traffic := func(l load) {
			d.keepLookingUp(l, s.client, clusterIP(d.kubeDNS))
			d.keepLookingUp(l, s.a.Namespace, clusterIP(d.kubeDNS))
		}
		return trial{traffic: traffic, check: func() {
			d.steadyPortAnsweredBy(current)
			load := s.newLoad()
			traffic(load)
			d.rollOut(load, current, next)
			current, next = next, current
			if s.inIPVS() { // IPVS forgets a terminating endpoint's UDP flows at once, with their answers.
				load.expectOnly(lab.Served, lab.Lost)
			} else {
				load.expectOnly(lab.Served)
			}
			d.steadyPortAnsweredBy(current)
			d.expectAnswersBy(clusterIP(d.kubeDNS), current[0].IPs, current[1].IPs)
		}}
	})
}

// cacheIPs are the addresses that a node-local cache has beside the ClusterIP.
var cacheIPs = lab.ParseIPs("169.254.20.10", "fd00:169:254::10")

// editCacheRules inserts (-I) or deletes (-D) the rules that keep a cache's traffic from conntrack.
func (s *site) editCacheRules(verb string, addresses ...lab.IPs) {
	s.Helper()
	for _, family := range lab.Families {
		var raw, filter strings.Builder
		for _, ips := range addresses {
			for _, protocol := range []string{"udp", "tcp"} {
				to := fmt.Sprintf("-d %s -p %s --dport 53", ips[family], protocol)
				from := fmt.Sprintf("-s %s -p %s --sport 53", ips[family], protocol)
				for _, match := range []string{"PREROUTING " + to, "OUTPUT " + to, "OUTPUT " + from} {
					fmt.Fprintln(&raw, verb, match, "-j NOTRACK")
				}
				fmt.Fprintln(&filter, verb, "INPUT", to, "-j ACCEPT")
				fmt.Fprintln(&filter, verb, "OUTPUT", from, "-j ACCEPT")
			}
		}
		rules := s.file("rules", fmt.Sprintf("*filter\n%sCOMMIT\n*raw\n%sCOMMIT\n", &filter, &raw))
		_, err := s.a.Run(s.backend.Tool(family, "-restore"), "--noflush", rules)
		s.must(err)
	}
}

// startCache does on node a what NodeLocal DNSCache does. It asks CoreDNS through a second Service, over TCP.
func (d *clusterDNS) startCache(pods ...*lab.Pod) {
	d.Helper()
	upstream := d.service("kube-dns-upstream", ready(pods...), dnsPorts)
	addresses := slices.Concat(cacheIPs.Strings(), d.kubeDNS.Spec.ClusterIPs)
	d.ip(d.a, "link add nodelocaldns type bridge") // Not every kernel has dummy links.
	for _, address := range addresses {
		addr := netip.MustParseAddr(address)
		d.must(d.a.AddAddress("nodelocaldns", netip.PrefixFrom(addr, addr.BitLen())))
	}
	d.editCacheRules("-I", cacheIPs, clusterIP(d.kubeDNS).ips)
	// It has no plugin cache, so that every lookup takes the whole way.
	d.startCoreDNS(d.a, d.a.Namespace, "bind "+strings.Join(addresses, " "), ownName(cacheIPs),
		"forward . "+upstream.Spec.ClusterIP+" {\nforce_tcp\nexpire 1ms\n}")
	for _, server := range at(cacheIPs, dnsPort).requests() {
		d.eventually(func() error { return d.answeredBy(d.client, server, cacheIPs) })
	}
}

func TestNeighbourNodeLocalDNS(t *testing.T) {
	neighbourScenario(t, everyMode, func(s *site) trial {
		d := s.newClusterDNS(s.b1)
		d.startCache(s.b1)
		shared, own := clusterIP(d.kubeDNS), at(cacheIPs, dnsPort)
		traffic := func(l load) {
			if s.mode != modeIPVS {
				d.keepLookingUp(l, s.client, shared, own)
				d.keepLookingUp(l, s.a.Namespace, shared, own)
				return
			}
			d.keepLookingUp(l, s.a.Namespace, own)
			// The ClusterIP passes between IPVS and the cache, so a lookup under way needs its second try.
			l.inTurn("lookups at the ClusterIP", []target{shared}, func(server lab.Request) lab.Result {
				server.Timeout = 10 * time.Second
				result := d.lookUpWeb(s.client, server)
				if result.Outcome == lab.Lost {
					result.Outcome = lab.Served
				}
				return result
			})
		}
		return trial{traffic: traffic, check: func() {
			d.expectAnswersBy(own, cacheIPs)
			s.is(lab.Served, s.client, at(shared.ips, dnsMetricsPort).over(lab.TCP))
			if s.inIPVS() { // IPVS also takes untracked packets. It serves those of pods, and loses the node's.
				for _, server := range shared.requests() {
					s.must(d.answeredBy(s.client, server, s.b1.IPs))
				}
				return
			}
			d.expectAnswersBy(shared, cacheIPs)

			s.Log("the rule that refuses an empty Service must spare the cache")
			s.setEndpoints(d.kubeDNS)
			s.settle()
			d.expectAnswersBy(shared, cacheIPs)
			s.setEndpoints(d.kubeDNS, s.b1.Endpoint)
			s.settle()

			s.Log("without the cache's rules, the Service takes over")
			s.editCacheRules("-D", shared.ips)
			d.expectAnswersBy(shared, s.b1.IPs)
			s.editCacheRules("-I", shared.ips)
		}}
	})
}
