package e2e

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/sluice/sluice/test/debian"
	"github.com/sluice/sluice/test/lab"
)

const nftablesMode = "--proxy-mode=nftables"

// nft runs commands on node a in one transaction. TABLE stands for the proxy's, in each family.
func (w *world) nft(commands string) {
	w.Helper()
	var both []string
	for _, family := range lab.Families {
		both = append(both, strings.ReplaceAll(commands, "TABLE", lab.ProxyTable(family)))
	}
	_, err := w.a.Run("nft", strings.Join(both, "; "))
	w.must(err)
}

func TestTheNFTablesModeGuardsClusterIPs(t *testing.T) {
	t.Parallel()
	play := func(w *world) {
		web := w.service("web", ready(w.b1))
		w.start(nftablesMode)
		w.expect(w.client, clusterIP(web), servedBy(w.b1))
		// The outside host would refuse what got through.
		unused := lab.ParseIPs("10.96.0.3", "fd00:10:96::3")
		for _, ip := range unused {
			w.must(w.outside.AnswerFor(netip.PrefixFrom(ip, ip.BitLen())))
		}
		w.await(w.client, at(unused, 80).over(lab.UDP), unserved)
		for _, request := range at(clusterIP(web).ips, 81).requests() {
			result := w.client.Ask(request)
			if result.Outcome != lab.Refused && (w.isSluice(w.a) || !errors.Is(result.Err, lab.ErrSlowRefusal)) {
				w.Errorf("%s was %s, want a ClusterIP's other ports refused", request, result)
			}
		}
		if w.isSluice(w.a) {
			w.awaitCommand(4, "the connection is rejected", "explain", web.Spec.ClusterIP+":81")
			w.awaitCommand(4, "the connection is dropped", "explain", "10.96.0.3:80")
		}
	}
	variant(t, "nftables", sluiceBinary, lab.NFTables, play)
	variant(t, "upstream", upstreamBinary, lab.NFTables, play)
}

func TestEveryChangeToTheNFTablesTableIsRepaired(t *testing.T) {
	backendScenario(t, lab.NFTables, func(w *world) {
		web := w.exposed(ready(w.a1, w.b1), sourceRanges("192.0.2.0/24", "2001:db8::/64"))
		w.start(neverCompare)
		rules := w.tables("nat")
		element := strings.Fields(rules["IPv4 nat"].Matching(`^-A @endpoints-`)[0])
		endpoints, key := element[1][1:], strings.Join(element[2:7], " ")

		for i, damage := range []string{
			"flush ruleset",
			"flush table TABLE",
			"add table TABLE { flags dormant; }",
			"delete chain TABLE service-sluice/nat-prerouting",
			"insert rule TABLE services drop",
			"add chain TABLE service-sluice/filter-forward { policy drop; }",
			"add chain TABLE stray { type filter hook prerouting priority 0; policy drop; }",
			"rename chain TABLE masquerading renamed",
			"delete chain TABLE service-sluice/filter-output; " +
				"add chain TABLE service-sluice/filter-output { type filter hook output priority -110; }",
			"delete table TABLE; add table TABLE; add set TABLE cluster-ips { type inet_service; }",
			"flush map TABLE service-ips",
			fmt.Sprintf("delete element ip kube-proxy %s { %s }; add element ip kube-proxy %[1]s { %[2]s : "+
				"10.244.9.9 . 9 }", endpoints, key),
		} {
			repairs := w.series("sluice_repairs_total")
			w.nft(damage)
			w.Logf("damage %d: %s", i, damage)
			w.awaitSeriesAbove("sluice_repairs_total", repairs)
			w.awaitTables(rules, "nat")
			w.await(w.client, clusterIP(web).over(lab.TCP), servedBy(w.a1, w.b1))
		}
		w.awaitLog("the nftables table kube-proxy was deleted")
		w.expect(w.outside, balancer, masqueradedTo(w.a1, w.b1))
	})
}

func TestARestartOnNFTablesWritesNothingAndKeepsAffinity(t *testing.T) {
	backendScenario(t, lab.NFTables, func(w *world) {
		web, _ := w.everyKindOfService()
		crowd := w.newCrowd(clusterIP(w.service("sticky", ready(w.a1, w.b1, w.b2), affinity(3600))))
		w.start()
		backends, load := crowd.visit(), w.newLoad()
		load.connect(w.client, clusterIP(web))
		load.converse(w.outside, nodePort(w.a, web))

		w.start().Kill()
		w.start()
		w.expectSeries("sluice_writes_total", 0)
		crowd.expectStillAt(backends)
		load.expectOnly(lab.Served)
	})
}

func TestTakeoverFromTheNFTablesModeAndRollback(t *testing.T) {
	backendScenario(t, lab.NFTables, func(w *world) {
		web := w.exposed(ready(w.a1, w.b1), sourceRanges("192.0.2.0/24", "2001:db8::/64"))
		sticky := w.service("sticky", ready(w.a1, w.b1, w.b2), affinity(3600))
		upstream := w.optionsFor(setup{false, inNFTables}, lab.NFT)
		w.startOn(w.a, upstream)
		crowd, load := w.newCrowd(clusterIP(sticky)), w.newLoad()
		backends := crowd.visit()
		load.connect(w.client, clusterIP(web))
		load.connect(w.outside, balancer)
		load.converse(w.outside, nodePort(w.a, web))
		load.run()

		w.start(nftablesMode)
		crowd.expectStillAt(backends)
		w.awaitNoRules(`^:@?(endpoint|affinity|firewall|external)-`)
		crowd.expectStillAt(backends)
		load.run()

		w.startOn(w.a, upstream)
		load.expectOnly(lab.Served)
		// What stays of Sluice's steers nothing.
		w.setEndpoints(web, w.a2.Endpoint)
		w.setEndpoints(sticky, w.a2.Endpoint)
		w.settle()
		w.expect(w.outside, balancer, masqueradedTo(w.a2))
		w.expect(w.client, clusterIP(sticky), servedBy(w.a2))
		w.awaitNoRules(`^-A service-sluice/|goto service-sluice/`)

		w.start(nftablesMode)
		w.expect(w.outside, balancer, masqueradedTo(w.a2))
		w.expect(w.client, clusterIP(sticky), servedBy(w.a2))
	})
}

func TestEveryNFTListsTheTableAndLoadsItsRendering(t *testing.T) {
	backendScenario(t, lab.NFTables, func(w *world) {
		web, _ := w.everyKindOfService()
		w.service("hashed", ready(w.a1, w.b1), askForScheduler("source-hash"))
		w.service("in-turn", ready(w.a1, w.b1), askForScheduler("round-robin"))
		sticky := w.service("sticky", ready(w.b2), affinity(60))
		w.start(nftablesMode)
		w.expect(w.client, clusterIP(sticky), servedBy(w.b2))
		for _, suite := range debian.Suites {
			listing, err := w.a.Run(w.toolsOf(suite).Program("nft"), "list", "ruleset")
			w.must(err)
			if !strings.Contains(listing, w.b2.IPs[lab.IPv6].String()) {
				w.Errorf("nft %s does not show the endpoints:\n%s", suite.NFT, listing)
			}
		}

		// The same objects, rendered and loaded by nft in place of the daemon's table.
		w.must(w.proxies[w.a].Stop())
		dump, err := exec.Command(w.kubectl(), "--kubeconfig="+w.view.Kubeconfig, "get", "svc,endpointslices", "-A",
			"-o", "yaml").Output()
		w.must(err)
		path := filepath.Join(w.TempDir(), "dump.yaml")
		w.save(path, string(dump))
		w.nft("flush ruleset")
		for _, family := range lab.Families {
			rendered := w.runSluice(0, "render", "-f", path, "--dataplane=nftables", "--cluster-cidr="+lab.ClusterCIDR,
				"--ip-family="+string(family))
			w.must(os.WriteFile(path+".nft", []byte(rendered), 0o600))
			_, err := w.a.Run(w.toolsOf(debian.Trixie).Program("nft"), "-f", path+".nft")
			w.must(err)
		}
		w.expect(w.client, clusterIP(web), servedBy(w.a1, w.b1))
		w.expect(w.client, clusterIP(sticky), servedBy(w.b2))

		w.start()
		w.expect(w.outside, balancer, masqueradedTo(w.a1, w.b1))
	})
}

func (w *world) kubectl() string {
	w.Helper()
	path, err := lab.FindBinary("kubectl")
	w.must(err)
	return path
}

func TestNFTablesNeedsNoProgramAndLeavesIPTablesAlone(t *testing.T) {
	backendScenario(t, lab.NFTables, func(w *world) {
		web := w.service("web", ready(w.b1))
		w.iptables("-t", "nat", "-A", "PREROUTING", "-p", "tcp", "--dport", "9", "-j", "RETURN")
		save := func() string {
			saved, err := w.a.Run("iptables-nft-save")
			w.must(err)
			return lab.Rules(strings.Split(saved, "\n")).Matching(`^[-*]`).String()
		}
		before, options := save(), w.options(nftablesMode)
		options.Env = []string{"PATH=" + w.TempDir()}
		w.startOn(w.a, options)
		w.expect(w.client, clusterIP(web), servedBy(w.b1))
		w.runSluice(0, "doctor", "other-proxy", "iptables", "kernel-matches", "backend", "leftover-rules",
			"xtables-lock")
		if diff := cmp.Diff(before, save()); diff != "" {
			w.Errorf("iptables has other rules (-before +after):\n%s", diff)
		}
	})
}

// The sizes cross those at which a frontend moves to another chain.
func TestNoConnectionIsLostWhileEndpointsComeAndGo(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		members := w.replicas(20)
		web, sticky := w.service("web", members), w.service("sticky", members, affinity(60))
		w.start()
		load := w.newLoad()
		for _, service := range []target{clusterIP(web), clusterIP(sticky)} {
			for _, request := range service.over(lab.TCP).requests() {
				load.streams[request.String()] = w.client.Traffic(request, loadPause/10)
			}
		}
		for i, size := range []int{1, 17, 4, 5, 16, 2, 9, 8, 20, 3} {
			current := members[i%2*(len(members)-size):][:size]
			w.setEndpoints(web, current...)
			w.setEndpoints(sticky, current...)
			w.awaitCommittedSlices(web)
			wanted := map[string]bool{}
			for _, m := range current {
				wanted[m(lab.IPv4).Addresses[0]] = true
			}
			for _, service := range []target{clusterIP(web), clusterIP(sticky)} {
				for _, result := range burst(w.client, service.only(lab.IPv4).over(lab.TCP), 40) {
					if !wanted[result.Endpoint.Addr().String()] {
						w.Errorf("a connection was %s, want one of %v", result, wanted)
					}
				}
			}
		}
		load.expectOnly(lab.Served)
	})
}

func TestAffinityOnNFTablesHoldsManyClientsOnAllPorts(t *testing.T) {
	backendScenario(t, lab.NFTables, func(w *world) {
		const clients = 100_000
		web := w.service("web", w.replicas(5), affinity(3600))
		w.addClientRanges()
		w.start()
		w.must(w.a.Sysctl("net/netfilter/nf_conntrack_tcp_timeout_close=1"))
		for family, count := range map[lab.Family]int{lab.IPv4: clients, lab.IPv6: 300} {
			to := clusterIP(web).only(family)
			first := w.endpointsOfClients(count, to.over(lab.TCP).requests()[0])
			// The oldest are the ones that a full table would have lost.
			if n := moved(first[:count/10], w.endpointsOfClients(count/10, to.over(lab.UDP).requests()[0])); n > 0 {
				w.Errorf("%s: %d clients moved", family, n)
			}
			if n := moved(first[:count-1], first[1:]); n < count/2 {
				w.Errorf("%s: neighbours differ %d times of %d, want clients spread", family, n, count)
			}
		}
	})
}
