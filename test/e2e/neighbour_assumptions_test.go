//go:build neighbours

package e2e

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"

	"github.com/sluice/sluice/test/lab"
)

// Calico and Cilium do not run here. These rules stand for what they assume of
// kube-proxy; docs/compatibility.md has the list.
func TestNeighbourAssumptionsOfCalicoAndCilium(t *testing.T) {
	neighbourScenario(t, everyBackend, func(s *site) trial {
		web, empty := s.exposed(ready(s.b1)), s.service("empty", nil)
		s.addPluginChains()
		return trial{
			check: func() {
				s.keepsThePluginsPlaces()
				s.leavesOtherMarks(web)
				s.showsItsMode()
				s.is(lab.Refused, s.client, clusterIP(empty))
				s.earlyPolicySeesTheService(web)
				if s.mode == modeIPVS && !s.isSluice(s.a) {
					return // IPVS passes by FORWARD, which Calico knows from kube-ipvs0.
				}
				s.policySeesTheClientAndTheEndpoint(web)
				s.pluginCanPreventMasquerading(web)
			},
			traffic: func(l load) {
				l.connect(s.client, clusterIP(web))
				l.converse(s.outside, nodePort(s.a, web))
			},
		}
	})
}

// pluginHooks are the chains in which both plugins want their jump first.
var pluginHooks = map[string][]string{
	"filter": {"INPUT", "FORWARD", "OUTPUT"},
	"nat":    {"PREROUTING", "OUTPUT", "POSTROUTING"},
}

// calicoLast are the rules that Calico wants at the very end of FORWARD.
var calicoLast = []string{
	"FORWARD -m comment --comment PLUGIN -m mark --mark 0x10000/0x10000 -j ACCEPT",
	"FORWARD -m comment --comment PLUGIN -j MARK --set-xmark 0x10000/0x10000",
}

func (s *site) rule(format string, args ...any) {
	s.Helper()
	s.iptables(strings.Fields(fmt.Sprintf(format, args...))...)
}

func (s *site) addPluginChains() {
	for table, hooks := range pluginHooks {
		for _, hook := range hooks {
			s.rule("-t %s -N PLUGIN-%s", table, hook)
			s.rule("-t %s -I %s -j PLUGIN-%[2]s", table, hook)
		}
	}
	for _, rule := range calicoLast {
		s.rule("-A %s", rule)
	}
}

// keepsThePluginsPlaces moves the plugins' rules back to their places, as their
// agents do. A proxy that then moved its own would start an endless fight.
func (s *site) keepsThePluginsPlaces() {
	s.Helper()
	for table, hooks := range pluginHooks {
		for _, hook := range hooks {
			s.rule("-t %s -D %s -j PLUGIN-%[2]s", table, hook)
			s.rule("-t %s -I %s -j PLUGIN-%[2]s", table, hook)
		}
	}
	for _, rule := range calicoLast {
		s.rule("-D %s", rule)
		s.rule("-A %s", rule)
	}
	ends := func() (lines []string) {
		for _, family := range lab.Families {
			for _, table := range []string{"filter", "nat"} {
				rules := s.rules(family, table)
				for _, hook := range pluginHooks[table] {
					lines = append(lines, rules.Matching("^-A " + hook + " ")[0])
				}
				forward := rules.Matching("^-A FORWARD ")
				lines = append(lines, forward[max(0, len(forward)-len(calicoLast)):]...)
			}
		}
		return lines
	}
	before := ends()
	s.startOn(s.a, s.proxies[s.a].Options) // A start looks at every jump.
	s.settle()
	if diff := cmp.Diff(before, ends()); diff != "" {
		s.Errorf("the proxy has taken the plugins' places (-before +after):\n%s", diff)
	}
}

// leavesOtherMarks sets every bit of the mark but kube-proxy's 0x4000, and drops a
// packet for a pod that leaves with any other mark. Calico has 0xffff0000, and
// Cilium the rest too.
func (s *site) leavesOtherMarks(web *corev1.Service) {
	s.Helper()
	const table = `table inet plugin {
		chain prerouting { type filter hook prerouting priority -150; th dport != %[1]d meta mark set 0xffffbfff; }
		chain output { type route hook output priority -150; th dport %[2]d meta mark set 0xffffbfff; }
		chain postrouting { type filter hook postrouting priority 200; th dport %[1]d meta mark != %#[3]x drop; }
	}`
	for _, c := range []struct {
		mark uint32
		want lab.Outcome
	}{{0xffffbfff, lab.Served}, {0xffff3fff, lab.Lost}} { // The second proves that the table sees the packets.
		_, err := s.a.Run("nft", fmt.Sprintf(table, lab.TargetPort, lab.ServicePort, c.mark))
		s.must(err)
		s.is(c.want, s.outside, nodePort(s.a, web).over(lab.TCP))
		if c.want == lab.Served {
			s.is(c.want, s.client, clusterIP(web))
			s.is(c.want, s.a.Namespace, clusterIP(web))
		}
		_, err = s.a.Run("nft", "delete table inet plugin")
		s.must(err)
	}
}

// showsItsMode checks the signs by which Calico chooses nftables, an iptables backend and its
// rules for IPVS, and that no new address could be taken for the node's.
func (s *site) showsItsMode() {
	s.Helper()
	place := string(s.mode.backend)
	if s.mode == modeNFTables {
		place = inNFTables
	}
	s.expectRulesIn(place)
	// Open connections pass INPUT for as long as IPVS has them, so the link must last as long.
	wantsLink := s.mode == modeIPVS && !s.isSluice(s.a)
	link, err := s.a.Netlink.LinkByName("kube-ipvs0")
	if hasLink := err == nil && !strings.Contains(link.Attrs().Alias, "draining"); hasLink != wantsLink {
		s.Errorf("has a kube-ipvs0 that is not draining: %t (%v), want %t", hasLink, err, wantsLink)
	}
	for line := range strings.Lines(s.ip(s.a, "-oneline address show scope global")) {
		if !slices.Contains([]string{"eth0", "api0", lab.PodBridge, "kube-ipvs0"}, strings.Fields(line)[1]) {
			s.Errorf("the node has a new address: %s", line)
		}
	}
}

// earlyPolicySeesTheService is Calico's pre-DNAT policy.
func (s *site) earlyPolicySeesTheService(web *corev1.Service) {
	s.Helper()
	const rule = "-t mangle %s PREROUTING -p tcp --dport %d -j DROP"
	to := nodePort(s.a, web).over(lab.TCP)
	s.rule(rule, "-A", to.port)
	s.is(lab.Lost, s.outside, to)
	s.rule(rule, "-D", to.port)
}

func (s *site) policySeesTheClientAndTheEndpoint(web *corev1.Service) {
	s.Helper()
	for from, to := range map[*lab.Namespace]target{s.client: clusterIP(web), s.outside: nodePort(s.a, web)} {
		for _, family := range lab.Families {
			_, err := s.a.IPTables(s.backend, family, "-A", "PLUGIN-FORWARD",
				"-s", from.IPs[family].String(), "-d", s.b1.IPs[family].String(), "-j", "DROP")
			s.must(err)
		}
		s.is(lab.Lost, from, to.over(lab.TCP))
		s.rule("-F PLUGIN-FORWARD")
		s.is(lab.Served, from, to)
	}
}

// pluginCanPreventMasquerading has Cilium's two ways: clearing the mark in FORWARD,
// and accepting ahead of KUBE-POSTROUTING, which mode nftables does not have.
func (s *site) pluginCanPreventMasquerading(web *corev1.Service) {
	s.Helper()
	ways := map[string]string{"-t filter %s PLUGIN-FORWARD": " -j MARK --set-xmark 0/0x4000"}
	if s.mode != modeNFTables {
		ways["-t nat %s PLUGIN-POSTROUTING"] = " -j ACCEPT"
	}
	// The answers must come back through node a.
	s.answerThroughNodeA()
	for chain, action := range ways {
		s.rule(chain+action, "-A")
		s.expectSource(nodePort(s.a, web), s.outside.IPs)
		s.rule(chain, "-F")
		s.expectSource(nodePort(s.a, web), s.a.IPs)
	}
}

// expectSource asserts which address a pod sees of the outside client.
func (s *site) expectSource(to target, want lab.IPs) {
	s.Helper()
	for _, request := range to.requests() {
		source := want[lab.FamilyOf(request.To.Addr())]
		if result := s.outside.Ask(request); result.Source != source {
			s.Errorf("%s was %s, want the pod to see %s", request, result, source)
		}
	}
}
