package e2e

import (
	"fmt"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/sluice/sluice/test/lab"
)

// nativeRange matches the rules that iptables 1.8.7 cannot list on nft.
const nativeRange = `--dport \d+:\d+`

// portsFrom1000 gives a Service enough ports to be dispatched by ranges.
func portsFrom1000(protocols ...corev1.Protocol) edit {
	return func(s *corev1.Service) {
		s.Spec.Ports = nil
		for port := int32(1000); port < 1024; port++ {
			for i, protocol := range protocols {
				s.Spec.Ports = append(s.Spec.Ports, corev1.ServicePort{
					Name: fmt.Sprint("p", port, "-", i), Protocol: protocol, Port: port,
					TargetPort: intstr.FromInt32(lab.TargetPort),
				})
			}
		}
	}
}

func (w *world) expectSomeRule(table, pattern string) {
	w.Helper()
	for name, rules := range w.tables(table) {
		if len(rules.Matching(pattern)) == 0 {
			w.Errorf("%s has no line that matches %s", name, pattern)
		}
	}
}

// The programs that hack/deps.sh builds from the last release and the one before.
const (
	lastRelease     = "sluice-released"
	previousRelease = "sluice-previous"
)

// optionsOfRelease is options for one of those.
func (w *world) optionsOfRelease(release string, flags ...string) lab.ProxyOptions {
	w.Helper()
	binary, err := lab.FindBinary(release)
	w.must(err)
	options := w.options(flags...)
	options.Binary = binary
	return options
}

func TestUpgradeFromTheReleaseAndBack(t *testing.T) {
	sluiceScenario(t, func(w *world) { w.upgradeAndBack(lastRelease) })
}

// That release has no nftables data plane.
func TestUpgradeFromThePreviousReleaseAndBack(t *testing.T) {
	iptablesScenario(t, func(w *world) { w.upgradeAndBack(previousRelease) })
}

func (w *world) upgradeAndBack(release string) {
	wide := w.service("wide", ready(w.a1, w.b1), asNodePort, portsFrom1000(lab.TCP, lab.UDP))
	empty := w.service("empty", nil, portsFrom1000(lab.TCP))
	self := w.service("self", ready(w.a2))
	sticky := w.service("sticky", ready(w.a1, w.b1, w.b2), affinity(3600))
	onIPTables := w.backend != lab.NFTables
	if onIPTables {
		w.iptables("-P", "FORWARD", "DROP")
	}
	released := w.optionsOfRelease(release)
	w.startOn(w.a, released)
	if release == previousRelease {
		w.expectSomeRule("nat", nativeRange)
		w.expectSomeRule("filter", nativeRange)
		w.expectSomeRule("nat", "^:KUBE-SEP-9")
	}
	releasedRules := w.tables("nat", "filter")

	served, rejected := w.newLoad(), w.newLoad()
	served.connect(w.outside, clusterIP(wide))
	served.connect(w.a.Namespace, nodePort(w.a, wide))
	served.connect(w.a2.Namespace, clusterIP(self))
	served.converse(w.outside, nodePort(w.a, wide))
	served.converse(w.a2.Namespace, clusterIP(self))
	rejected.connect(w.client, clusterIP(empty).over(lab.TCP))
	crowd := w.newCrowd(clusterIP(sticky))
	backends := crowd.visit()
	served.run()

	w.start()
	if onIPTables {
		w.awaitNoRules(nativeRange + "|KUBE-SEP-9")
	}
	served.run()
	crowd.expectStillAt(backends)

	w.startOn(w.a, released)
	if onIPTables {
		w.awaitTables(releasedRules, "nat", "filter")
	}
	served.expectOnly(lab.Served)
	rejected.expectOnly(lab.Refused)
	if !onIPTables { // That release cannot read the affinity sets, so clients move once.
		backends = crowd.visit()
	}
	crowd.expectStillAt(backends)
}

func TestRangesOfPortsWithAndWithoutMultiport(t *testing.T) {
	iptablesScenario(t, func(w *world) {
		wide := w.service("wide", ready(w.b1), portsFrom1000(lab.TCP, lab.UDP, corev1.ProtocolSCTP))
		ips := clusterIP(wide).ips
		expectEachPort := func(ports ...int32) {
			for _, port := range ports {
				w.expect(w.client, at(ips, port), servedBy(w.b1))
				for _, family := range lab.Families {
					backend := w.rawSCTPSocket(w.b1.Namespace, family)
					w.sendInit(w.client, ips.Port(family, port))
					w.expectInit(backend, w.client.IPs[family])
				}
			}
		}
		w.start()
		for _, protocol := range []string{"tcp", "udp", "sctp"} {
			w.expectSomeRule("nat", "-p "+protocol+" -m multiport --dports 1008:1023 ")
		}
		expectEachPort(1007, 1008, 1023)

		w.startOn(w.a, w.lacking("multiport"))
		w.awaitLog(`lacks an iptables extension.*multiport`)
		w.awaitNoRules(nativeRange + "|multiport")
		expectEachPort(1000, 1022)
	})
}
