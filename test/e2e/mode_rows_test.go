package e2e

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/sluice/sluice/test/lab"
)

const (
	ipvsMode = "--proxy-mode=ipvs"
	// sshPort stands for any of the node's own listeners.
	sshPort int32 = 22
)

// ipvsRows are what kube-proxy does in its ipvs mode, and not in the others. They
// run against Sluice here, and against kube-proxy itself in a guest.
var ipvsRows = map[string]func(modeWorld){
	"addresses are local":       addressesAreLocal,
	"arp":                       theNodeAnswersARP,
	"no cluster CIDR":           withoutAClusterCIDR,
	"no local endpoint":         aLocalClusterIPFallsBack,
	"forward policy":            servicesPassTheForwardPolicy,
	"forwarding and lone reply": loneRepliesAreForwarded,
}

func TestTheIPVSMode(t *testing.T) {
	t.Parallel()
	for name, row := range ipvsRows {
		t.Run(name, func(t *testing.T) {
			sluiceScenario(t, func(w *world) {
				row(modeWorld{world: w, run: func(flags ...string) { w.start(append(flags, ipvsMode)...) }})
			})
		})
	}
}

// A modeWorld judges by single packets, so that a slow guest can play it too.
type modeWorld struct {
	*world
	// run starts the proxy in the mode under test.
	run func(flags ...string)
	// wait replaces the time for which a client waits for an answer.
	wait time.Duration
}

// outcome says whether each request of a target meets the same fate.
func (w modeWorld) outcome(from *lab.Namespace, to target, want lab.Outcome) (err error) {
	for _, request := range to.requests() {
		if request.Timeout = w.wait; want == lab.Lost {
			request.Timeout = 300*time.Millisecond + w.wait/10
		}
		result := from.Ask(request)
		refusedByICMP := want == lab.Refused && errors.Is(result.Err, lab.ErrSlowRefusal) && !w.isSluice(w.a)
		if result.Outcome != want && !refusedByICMP {
			err = errors.Join(err, fmt.Errorf("%s to %s was %s, want %s", from.Name, request, result, want))
		}
	}
	return err
}

func (w modeWorld) is(want lab.Outcome, from *lab.Namespace, targets ...target) {
	w.Helper()
	for _, to := range targets {
		if err := w.outcome(from, to, want); err != nil {
			w.Error(err)
		}
	}
}

func (w modeWorld) becomes(want lab.Outcome, from *lab.Namespace, to target) {
	w.Helper()
	w.eventually(func() error { return w.outcome(from, to, want) })
}

// ip runs that program on a node, and returns what it prints.
func (w modeWorld) ip(node *lab.Node, args string) string {
	w.Helper()
	out, err := node.Run("ip", strings.Fields(args)...)
	w.must(err)
	return out
}

func (w modeWorld) listen(ns *lab.Namespace, ports ...int32) {
	w.Helper()
	server, err := ns.Serve(ports...)
	w.must(err)
	w.Cleanup(server.Close)
}

func (w modeWorld) expectSysctl(name, want string) {
	w.Helper()
	if got, err := w.a.ReadProc("sys/" + name); got != want {
		w.Errorf("%s is %q (%v), want %s", name, got, err, want)
	}
}

// healthCheck says whether a health-check port answers on some addresses.
func (w modeWorld) healthCheck(ips lab.IPs, service *corev1.Service) (err error) {
	for family := range ips {
		url := "http://" + ips.Port(family, service.Spec.HealthCheckNodePort).String()
		err = errors.Join(err, w.outside.ExpectStatus(url, 200))
	}
	return err
}

func addressesAreLocal(w modeWorld) {
	web := w.exposed(ready(w.a1), externalLocal)
	w.listen(w.a.Namespace, sshPort)
	w.ip(w.a, "-4 route del default")
	w.ip(w.a, "-6 route del default")
	cached := clusterIP(w.service("cached", ready(w.a1))).ips // As by a node-local cache.
	addresses("lo", cached)(nil, w.world)
	w.run()
	w.is(lab.Served, w.a.Namespace, clusterIP(web), balancer, external)
	w.is(lab.Served, w.outside, at(w.a.IPs, sshPort), nodePort(w.a, web))
	for _, ips := range []lab.IPs{clusterIP(web).ips, balancerIPs, externalIPs} {
		for _, from := range w.places() {
			w.is(lab.Refused, from, at(ips, sshPort), at(ips, web.Spec.Ports[0].NodePort))
		}
		for _, ip := range ips {
			if answered := w.ping(w.outside, ip); answered {
				w.Errorf("%s answers ping", ip)
			}
		}
	}
	w.is(lab.Refused, w.outside, at(cached, sshPort))
	for _, ip := range w.a.IPs {
		if !w.ping(w.outside, ip) {
			w.Errorf("the node's own address %s does not answer ping", ip)
		}
	}
	// Some load balancers send their health checks to their own address.
	w.eventually(func() error { return w.healthCheck(balancerIPs, web) })
}

// The outside host gets a subnet, so that it must ask who has each address.
func theNodeAnswersARP(w modeWorld) {
	first, second := lab.ParseIPs("192.0.2.201"), lab.ParseIPs("192.0.2.202")
	w.service("web", ready(w.a1), func(s *corev1.Service) {
		s.Spec.ExternalIPs = append(first.Strings(), second.Strings()...)
	})
	w.must(w.outside.AddAddress("eth0", netip.MustParsePrefix("192.0.2.200/29")))
	w.run()
	w.is(lab.Served, w.outside, at(first, lab.ServicePort))
	w.expectSysctl("net/ipv4/conf/all/arp_ignore", "0")

	w.run("--ipvs-strict-arp")
	w.expectSysctl("net/ipv4/conf/all/arp_ignore", "1")
	w.expectSysctl("net/ipv4/conf/all/arp_announce", "2")
	w.is(lab.Lost, w.outside, at(second, lab.ServicePort))
	w.is(lab.Served, w.client, at(second, lab.ServicePort))
}

func withoutAClusterCIDR(w modeWorld) {
	remote := w.exposed(ready(w.b1), externalLocal)
	near := w.service("near", ready(w.a2))
	// Its pod has no route to the address that the node would choose.
	for _, ip := range w.a.IPs {
		w.must(w.a2.AnswerFor(netip.PrefixFrom(ip, ip.BitLen())))
	}
	w.run(lab.NoClusterCIDR)
	w.is(lab.Served, w.client, balancer, external, clusterIP(remote))
	w.is(lab.Served, w.a.Namespace, clusterIP(near))
	// kube-proxy loses these: they leave unmasqueraded, from the load balancer's own address.
	if w.isSluice(w.a) {
		w.is(lab.Served, w.a.Namespace, balancer)
	}
}

func aLocalClusterIPFallsBack(w modeWorld) {
	web := w.service("web", ready(w.b1), internalLocal, asNodePort)
	agent := w.service("agent", ready(w.b1), internalLocal) // With no other frontend, it does not.
	onlyBy := func(pod *lab.Pod) {
		w.Helper()
		w.eventually(func() error {
			for _, request := range slices.Repeat(clusterIP(web).over(lab.TCP).requests(), 8) {
				request.Timeout = w.wait
				for _, from := range []*lab.Namespace{w.client, w.a.Namespace} {
					if result := from.Ask(request); result.Endpoint.Addr() != pod.IPs[lab.FamilyOf(request.To.Addr())] {
						return fmt.Errorf("%s to %s was %s, want %s", from.Name, request, result, pod.Name)
					}
				}
			}
			return nil
		})
	}
	w.run()
	onlyBy(w.b1)
	unserved := lab.Lost
	if !w.isSluice(w.a) {
		unserved = lab.Refused
	}
	w.is(unserved, w.client, clusterIP(agent).over(lab.TCP))
	w.setEndpoints(web, ready(w.a1, w.b1)...)
	onlyBy(w.a1)
	w.setEndpoints(web, ready(w.b1)...)
	onlyBy(w.b1)
}

func servicesPassTheForwardPolicy(w modeWorld) {
	local, spread := w.exposed(ready(w.a1), externalLocal), w.service("spread", ready(w.b1), asNodePort)
	w.iptables("-P", "FORWARD", "DROP")
	// Another program's port forward is no Service's traffic.
	for family, ip := range w.a2.IPs {
		to := netip.AddrPortFrom(ip, uint16(lab.TargetPort)).String()
		rule := strings.Fields("-t nat -A PREROUTING -p tcp --dport 2222 -j DNAT --to " + to)
		_, err := w.a.IPTables(w.backend, family, rule...)
		w.must(err)
	}
	for _, scheduler := range []string{"rr", "sh"} {
		w.run("--ipvs-scheduler=" + scheduler)
		w.is(lab.Served, w.outside, nodePort(w.a, local), balancer, nodePort(w.a, spread))
		w.is(lab.Served, w.client, clusterIP(local), clusterIP(spread))
		w.is(lab.Served, w.a1.Namespace, clusterIP(local))
	}
	w.is(lab.Lost, w.outside, at(w.a.IPs, 2222).over(lab.TCP))
	w.is(lab.Lost, w.client, at(w.b1.IPs, lab.TargetPort).over(lab.TCP))
	// A network plugin may ask for masquerading, and with that gets past the policy.
	w.iptables("-t", "nat", "-A", "PREROUTING", "-p", "tcp", "-j", "MARK", "--or-mark", "0x4000")
	w.is(lab.Served, w.client, at(w.b1.IPs, lab.TargetPort).over(lab.TCP))
}

// answerThroughNodeA gives node a only the replies of the outside host's connections to node b's pods.
func (w modeWorld) answerThroughNodeA() {
	for family, ip := range w.outside.IPs {
		w.must(w.b.Route(netip.PrefixFrom(ip, ip.BitLen()), w.a.IPs[family]))
	}
}

func loneRepliesAreForwarded(w modeWorld) {
	w.service("web", ready(w.a1))
	w.answerThroughNodeA()
	w.must(w.a.Sysctl("net/ipv4/ip_forward=0"))
	w.run()
	w.expectSysctl("net/ipv4/ip_forward", "1")
	w.is(lab.Served, w.outside, at(w.b1.IPs, lab.TargetPort).over(lab.TCP))
}
