package e2e

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/sluice/sluice/test/lab"
)

// modeScenario is sluiceScenario for one mode.
func modeScenario(t *testing.T, mode string, play func(modeWorld)) {
	sluiceScenario(t, func(w *world) {
		play(modeWorld{world: w, run: func(flags ...string) {
			plane := "--dataplane=iptables"
			if w.backend == lab.NFTables {
				plane = "--dataplane=nftables"
			}
			w.start(append([]string{mode, plane}, flags...)...)
		}})
	})
}

func TestTheIPTablesModePassesPoliciesOfDrop(t *testing.T) {
	modeScenario(t, "--proxy-mode=iptables", func(w modeWorld) {
		local, spread := w.exposed(ready(w.a1), externalLocal), w.service("spread", ready(w.b1), asNodePort)
		w.closeTheFirewall()
		w.run()
		w.is(lab.Served, w.outside, nodePort(w.a, spread))
		w.is(lab.Served, w.a1.Namespace, clusterIP(local))
		w.is(lab.Lost, w.outside, nodePort(w.a, local).over(lab.TCP)) // As under kube-proxy.
		w.must(w.healthCheck(w.a.IPs, local))
		w.awaitCommand(0, "forward", "doctor", "firewall-policy")

		// The CNI's portmap jumps there.
		w.iptables("-t", "nat", "-A", "PREROUTING", "-p", "tcp", "--dport", "9", "-j", "KUBE-MARK-MASQ")
		w.iptables("-F", "FORWARD")
		w.iptables("-F", "KUBE-NODEPORTS")
		w.becomes(lab.Served, w.outside, nodePort(w.a, spread))
		w.eventually(func() error { return w.healthCheck(w.a.IPs, local) })

		w.iptables("-P", "FORWARD", "ACCEPT")
		w.answerThroughNodeA()
		w.is(lab.Lost, w.outside, at(w.b1.IPs, lab.TargetPort).over(lab.TCP))
	})
}

func TestTheNFTablesModeLeavesTheFirewallAlone(t *testing.T) {
	modeScenario(t, nftablesMode, func(w modeWorld) {
		web := w.service("web", ready(w.b1), asNodePort)
		w.run(ipvsMode) // What that mode has accepted must go.
		w.run()
		w.is(lab.Refused, w.client, at(clusterIP(web).ips, 81))
		w.is(lab.Refused, w.a.Namespace, at(clusterIP(web).ips, 81))
		unused := lab.ParseIPs("10.96.0.3", "fd00:10:96::3")
		for _, ip := range unused { // The outside host would refuse what got through.
			w.must(w.outside.AnswerFor(netip.PrefixFrom(ip, ip.BitLen())))
		}
		w.becomes(lab.Lost, w.client, at(unused, 80).over(lab.UDP))
		w.expectLocalRoutes(0)
		w.awaitCommand(0, "forward", "doctor", "firewall-policy")

		w.iptables("-P", "FORWARD", "DROP")
		w.is(lab.Lost, w.outside, nodePort(w.a, web).over(lab.TCP))
		w.awaitCommand(1, "filter FORWARD", "doctor", "firewall-policy")

		w.iptables("-P", "FORWARD", "ACCEPT")
		w.answerThroughNodeA()
		w.is(lab.Served, w.outside, at(w.b1.IPs, lab.TargetPort).over(lab.TCP))
	})
}

// closeTheFirewall leaves only the node's own connections open.
func (w modeWorld) closeTheFirewall() {
	w.iptables("-A", "INPUT", "-i", "lo", "-j", "ACCEPT")
	w.iptables("-A", "INPUT", "-m", "conntrack", "--ctstate", "ESTABLISHED", "-j", "ACCEPT")
	w.iptables("-P", "INPUT", "DROP")
	w.iptables("-P", "FORWARD", "DROP")
}

func TestTheIPVSModeObeysNetworkPolicies(t *testing.T) {
	modeScenario(t, ipvsMode, func(w modeWorld) {
		web, spread := w.exposed(ready(w.a1), externalLocal), w.service("spread", ready(w.b1), asNodePort)
		for i := range 20 { // So that the accept rules make a tree.
			w.service(fmt.Sprint("more-", i), nil, asNodePort)
		}
		w.closeTheFirewall()
		w.iptables("-A", "FORWARD", "-j", "REJECT") // It is a policy in all but name.
		w.run()
		w.is(lab.Served, w.client, clusterIP(web), clusterIP(spread))
		w.is(lab.Served, w.outside, nodePort(w.a, web), nodePort(w.a, spread))
		w.must(w.healthCheck(w.a.IPs, web))

		rules := w.rules(lab.IPv6, "filter")
		w.run()
		if again := w.rules(lab.IPv6, "filter"); !slices.Equal(again, rules) {
			w.Errorf("a restart changed the rules from\n%s\nto\n%s", rules, again)
		}
		if w.backend != lab.NFTables {
			w.expectSeries("sluice_writes_total kind=rewrite", 0)
		}

		w.iptables("-D", "FORWARD", "-j", "REJECT")
		w.iptables("-A", "FORWARD", "-p", "tcp", "--dport", fmt.Sprint(lab.TargetPort), "-j", "DROP")
		w.eventually(func() error {
			for _, family := range lab.Families {
				rules := w.rules(family, "filter").Matching("^-A FORWARD")
				if !strings.HasSuffix(rules.String(), "ACCEPT") {
					return fmt.Errorf("the accept is not last:\n%s", rules)
				}
			}
			return nil
		})
		w.is(lab.Lost, w.client, clusterIP(web).over(lab.TCP))
		w.is(lab.Lost, w.outside, nodePort(w.a, spread).over(lab.TCP))
		w.is(lab.Served, w.client, clusterIP(web).over(lab.UDP))
	})
}

// kube-proxy binds such addresses too, and so cuts the nodes off from each other.
func TestTheIPVSModeLeavesMachinesTheirAddresses(t *testing.T) {
	modeScenario(t, ipvsMode, func(w modeWorld) {
		floating := lab.ParseIPs("203.0.113.9", "2001:db8:1::9")
		web := w.service("web", ready(w.a1), asLoadBalancer, func(s *corev1.Service) {
			s.Spec.ExternalIPs = slices.Concat(w.a.IPs.Strings(), floating.Strings(), []string{lab.APIAddress.String()})
		})
		w.setIngress(web, ingress(w.b.IPs, corev1.LoadBalancerIPModeVIP)...)
		w.listen(w.a.Namespace, sshPort)
		w.listen(w.b.Namespace, sshPort)
		w.run()
		w.is(lab.Served, w.a.Namespace, at(w.b.IPs, sshPort), at(w.b.IPs, lab.ServicePort))
		w.is(lab.Served, w.client, at(w.b.IPs, sshPort))
		w.is(lab.Served, w.b.Namespace, at(w.a.IPs, sshPort))

		w.is(lab.Refused, w.outside, at(floating, sshPort))
		for _, ip := range floating {
			w.must(w.a.AddAddress("eth0", netip.PrefixFrom(ip, ip.BitLen())))
		}
		w.becomes(lab.Served, w.outside, at(floating, sshPort))
		w.is(lab.Served, w.outside, at(floating, lab.ServicePort))
		w.expectLocalRoutes(2) // The ClusterIPs.
	})
}

// expectLocalRoutes waits until node a has that many for Services, in both families together.
func (w modeWorld) expectLocalRoutes(want int) {
	w.Helper()
	w.eventually(func() error {
		routes := w.ip(w.a, "route show table all proto 83")
		if got := strings.Count(routes, "\n"); got != want {
			return fmt.Errorf("want %d local routes, got:\n%s", want, routes)
		}
		return nil
	})
}

func TestTheIPVSModeKeepsItsRoutes(t *testing.T) {
	modeScenario(t, ipvsMode, func(w modeWorld) {
		web, gone, goneMeanwhile := w.service("web", ready(w.a1)), w.service("gone", nil), w.service("meanwhile", nil)
		w.ip(w.a, "-4 route del default")
		w.ip(w.a, "-6 route del default")
		w.run()
		w.expectLocalRoutes(6)
		w.remove(gone)
		w.expectLocalRoutes(4)

		w.ip(w.a, "link del sluice-lease")
		w.ip(w.a, "-6 route flush table local proto 83")
		w.becomes(lab.Served, w.a.Namespace, clusterIP(web))

		w.must(w.proxies[w.a].Stop())
		w.is(lab.Served, w.a.Namespace, clusterIP(web))
		w.remove(goneMeanwhile)
		w.run()
		w.expectLocalRoutes(2)
		w.is(lab.Served, w.a.Namespace, clusterIP(web))

		w.must(w.proxies[w.a].Stop())
		_, err := w.a.Run(w.binary, "--cleanup")
		w.must(err)
		w.expectLocalRoutes(0)
		w.expectRulesIn()
		if links := w.ip(w.a, "link"); strings.Contains(links, "sluice") {
			w.Errorf("a link is left:\n%s", links)
		}
	})
}
