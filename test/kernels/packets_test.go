//go:build kernels

package kernels

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"syscall"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/sluice/sluice/pkg/report"
	"github.com/sluice/sluice/test/lab"
)

var proxyFlags = []string{"--probe-services=default/probed", "--probe-interval=1s", "--iptables-sync-period=10s"}

// The steps of a plane build on each other, so the first failure ends them.
func TestPackets(t *testing.T) {
	for _, p := range planes {
		t.Run(p.name, func(t *testing.T) {
			w := newWorld(t, p)
			web := w.put(w.newService("web"), w.a1, w.b1)
			w.start(proxyFlags...)
			for _, step := range []struct {
				name string
				play func(world, service)
			}{
				{"routing", world.routing}, {"hairpin", world.hairpin}, {"policies", world.policies},
				{"affinity", world.affinity}, {"empty", world.emptyService}, {"held", world.heldPorts},
				{"flows", world.staleFlows}, {"probes", world.probes}, {"failover", world.failover},
				{"sctp", world.sctp},
				{"many", world.manyNodePorts}, {"restart", world.restart}, {"drift", world.drift},
				{"cleanup", world.cleanup},
			} {
				if !t.Run(step.name, func(t *testing.T) { step.play(world{t, w.cluster}, web) }) {
					t.Fatalf("Sluice logged:\n%s", w.proxy.LogTail(40))
				}
			}
		})
	}
}

// masqueraded is how the two pods see a client whose address node a replaces.
func (w world) masqueraded() sees { return sees{w.a1: w.a.Gateway, w.b1: w.a.IPs} }

func (w world) routing(web service) {
	w.awaitServed(w.client, web.clusterIP, sees{w.a1: w.client.IPs, w.b1: w.client.IPs})
	w.awaitServed(w.a.Namespace, web.clusterIP, w.masqueraded())
	w.awaitServed(w.outside, web.nodePort, w.masqueraded())
	w.awaitServed(w.outside, web.balancer, w.masqueraded())
}

func (w world) hairpin(web service) {
	w.awaitServed(w.a1.Namespace, web.clusterIP, sees{w.a1: w.a.Gateway, w.b1: w.a1.IPs})

	// Node b has no proxy, and leaves the address to node a.
	for family, ip := range web.clusterIP.ips {
		w.must(w.b.Route(netip.PrefixFrom(ip, ip.BitLen()), w.a.IPs[family]))
	}
	w.awaitServed(w.b1.Namespace, web.clusterIP, sees{w.a1: w.b1.IPs, w.b1: w.a.IPs})
}

func (w world) policies(service) {
	s := w.newService("local")
	s.Spec.ExternalTrafficPolicy = corev1.ServiceExternalTrafficPolicyLocal
	s.Spec.LoadBalancerSourceRanges = []string{"192.0.2.100/32", "2001:db8::100/128"}
	w.put(s, w.a1, w.b1)
	w.awaitServed(w.outside, s.nodePort, sees{w.a1: w.outside.IPs})
	w.awaitServed(w.outside, s.balancer, sees{w.a1: w.outside.IPs})
	w.awaitOutcome(w.client, s.balancer, lab.Lost)
}

func (w world) affinity(service) {
	s := w.newService("sticky")
	s.Spec.SessionAffinity = corev1.ServiceAffinityClientIP
	// The client is pinned to b1, stays there when a1 comes, and leaves when b1 goes.
	w.put(s, w.b1)
	w.awaitServed(w.client, s.clusterIP, sees{w.b1: w.client.IPs})
	w.put(s, w.a1, w.b1)
	w.awaitWritten()
	for _, request := range s.clusterIP.requests(lab.TCP, lab.UDP) {
		for range 10 {
			if result := w.client.Ask(request); result.Backend == w.a1.Name {
				w.Fatalf("%s was %s, want b1", request, result)
			}
		}
	}
	w.put(s, w.a1)
	w.awaitServed(w.client, s.clusterIP, sees{w.a1: w.client.IPs})
}

// awaitWritten returns once a new Service works, and with it every earlier change.
func (w world) awaitWritten() {
	w.Helper()
	marker := w.put(w.newService("marker"), w.b1)
	w.awaitServed(w.client, marker.clusterIP, sees{w.b1: w.client.IPs})
}

func (w world) emptyService(service) {
	s := w.put(w.newService("empty"))
	for _, from := range []*lab.Namespace{w.client, w.outside, w.a.Namespace} {
		for _, to := range []frontend{s.clusterIP, s.nodePort, s.balancer} {
			w.awaitOutcome(from, to, lab.Refused)
		}
	}
}

func (w world) heldPorts(web service) {
	for _, network := range []string{"tcp4", "tcp6", "udp4", "udp6"} {
		if err := w.a.TryBind(network, web.nodePort.port); !errors.Is(err, syscall.EADDRINUSE) {
			w.Errorf("binding %s port %d gave %v, want it in use", network, web.nodePort.port, err)
		}
	}
}

// A UDP socket keeps its source port, so only the deletion of its conntrack entry moves it.
func (w world) staleFlows(service) {
	s := w.put(w.newService("dns"), w.a1)
	w.awaitServed(w.client, s.clusterIP, sees{w.a1: w.client.IPs})
	var flows []*lab.Flow
	for _, request := range slices.Concat(s.clusterIP.requests(lab.UDP), s.nodePort.requests(lab.UDP)) {
		flow, _ := w.outside.Open(request) // The loop below judges it.
		defer flow.Close()
		flows = append(flows, flow)
	}
	for _, pod := range []*lab.Pod{w.a1, w.b1} {
		w.put(s, pod)
		for _, flow := range flows {
			w.eventually(func() error {
				if result := flow.Ask(); result.Backend != pod.Name {
					return fmt.Errorf("the flow from %s is %s, want %s", result.Client, result, pod.Name)
				}
				return nil
			})
		}
	}
}

func (w world) probes(service) {
	late, err := w.b.AddPod("late")
	w.must(err)
	s := w.put(w.newService("probed"), w.a1, late)
	w.eventually(func() error {
		if ejected := w.status().Ejected; len(ejected) != len(lab.Families) {
			return fmt.Errorf("status has %+v as ejected, want the pod in each family", ejected)
		}
		return nil
	})
	for _, request := range s.clusterIP.requests(lab.TCP) {
		w.awaitAnswers(w.client, request, sees{w.a1: w.client.IPs})
	}
	_, err = late.Serve(lab.TargetPort)
	w.must(err)
	w.awaitServed(w.client, s.clusterIP, sees{w.a1: w.client.IPs, late: w.client.IPs})
	w.put(s) // Probes are costly here.
}

// A pod's process is not there yet. Only the clients' own packets can tell.
func (w world) failover(service) {
	crashed, err := w.b.AddPod("crashed")
	w.must(err)
	s := w.put(w.newService("fails-over"), w.a1, crashed)
	for _, request := range s.clusterIP.requests(lab.TCP) {
		request.Patient, request.Timeout = true, patience
		w.eventually(func() error {
			if result := w.client.Ask(request); !result.Slowed {
				return fmt.Errorf("%s was %s at its first SYN, want a refusal to be held back", request, result)
			}
			return nil
		})
		w.eventually(func() error {
			w.client.Ask(request)
			if !slices.ContainsFunc(w.status().Ejected, func(e report.Ejection) bool {
				return e.Endpoint.Addr() == crashed.IPs[lab.FamilyOf(request.To.Addr())]
			}) {
				return fmt.Errorf("%s is not ejected", crashed.Name)
			}
			return nil
		})
	}
	if listed := w.run("nft", "list", "table", "ip6", "sluice-failover"); !strings.Contains(listed, "@complaints") {
		w.Errorf("this release's nft does not show the table:\n%s", listed)
	}
	w.put(s)
}

// With this many ports the rules pick among ranges of them.
func (w world) manyNodePorts(service) {
	s := w.newService("many")
	tcp := s.Spec.Ports[0]
	s.Spec.Type, s.Spec.Ports, s.Status = corev1.ServiceTypeNodePort, nil, corev1.ServiceStatus{}
	for i := range int32(45) {
		tcp.Name, tcp.Port, tcp.NodePort = fmt.Sprint("p", i), 1000+i, 31000+13*i
		s.Spec.Ports = append(s.Spec.Ports, tcp)
	}
	w.put(s, w.b1)
	for _, port := range s.Spec.Ports {
		for _, request := range (frontend{w.a.IPs, port.NodePort}).requests(lab.TCP) {
			w.eventually(func() error {
				if result := w.outside.Ask(request); result.Backend != w.b1.Name {
					return fmt.Errorf("%s was %s, want b1", request, result)
				}
				return nil
			})
		}
	}
	if listed := w.listRules(); !strings.Contains(listed, w.b1.IPs[lab.IPv6].String()) {
		w.Errorf("this release's tools do not show the endpoints:\n%s", listed)
	}
}

// listRules reads the rules with the tools that come with this kernel.
func (w world) listRules() string {
	w.Helper()
	if w.dataplane == "nftables" {
		return w.run("nft", "list", "ruleset")
	}
	listed := w.run(w.backend.Tool(lab.IPv4, "-save")) + w.run(w.backend.Tool(lab.IPv6, "-save"))
	if strings.Contains(listed, "incompatible") {
		w.Fatal(listed)
	}
	return listed
}

// expectUntroubled fails if this kernel or its tools made Sluice do without
// something, or take its own rules for another program's change.
func (w world) expectUntroubled() {
	w.Helper()
	if s := w.status(); len(s.Repairs)+len(s.Degraded)+len(s.Quarantined)+len(s.Leftovers) > 0 || !s.Synced {
		w.Errorf("status reports trouble: %+v", s)
	}
}

func (w world) restart(web service) {
	w.expectUntroubled()
	w.start(proxyFlags...)
	w.awaitServed(w.outside, web.nodePort, w.masqueraded())
	for _, family := range w.status().Families {
		if write := family.LastWrite; family.Rules == 0 || write != nil && write.Rules > 0 {
			w.Errorf("%s has %d rules after the write %+v, want those that were there", family.Name, family.Rules,
				write)
		}
	}
	w.expectUntroubled()
}

func (w world) drift(web service) {
	for _, family := range lab.Families {
		if w.dataplane == "nftables" {
			w.run("nft", "delete", "table", map[lab.Family]string{lab.IPv4: "ip", lab.IPv6: "ip6"}[family],
				"kube-proxy")
		} else {
			w.run(w.backend.Tool(family, ""), "-w", "-t", "nat", "-F")
		}
	}
	w.awaitServed(w.outside, web.nodePort, w.masqueraded())
	w.eventually(func() error {
		if len(w.status().Repairs) == 0 {
			return errors.New("status names no repair")
		}
		return nil
	})
}

func (w world) cleanup(web service) {
	w.must(w.proxy.Stop())
	w.run(sluice, "--cleanup")
	w.awaitOutcome(w.outside, web.nodePort, lab.Refused)
	if listed := w.listRules(); strings.Contains(listed, "10.244.") || strings.Contains(listed, "fd00:") {
		w.Errorf("rules are left:\n%s", listed)
	}
}
