package e2e

import (
	"fmt"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"

	"github.com/sluice/sluice/internal/ask/compare"
	"github.com/sluice/sluice/test/lab"
)

func TestCompareWithKubeProxy(t *testing.T) {
	t.Parallel()
	for _, backend := range lab.IPTablesBackends {
		variant(t, string(backend), upstreamBinary, backend, func(w *world) {
			w.playCompare("iptables-" + string(backend))
		})
	}
	variant(t, "nftables", upstreamBinary, lab.NFT, func(w *world) {
		w.playCompare("nftables", "--proxy-mode=nftables")
	})
}

// playCompare runs kube-proxy with flags, and wants its rules found in where.
func (w *world) playCompare(where string, flags ...string) {
	web := w.exposed(ready(w.a1, w.b1), sourceRanges("192.0.2.100/32", "198.51.100.0/24", "2001:db8::100/128"))
	w.service("local", ready(w.a1, w.b1), asNodePort, externalLocal, affinity(60))
	w.service("elsewhere", ready(w.b1), asNodePort, externalLocal, internalLocal)
	empty := w.service("empty", nil, asLoadBalancer, sourceRanges("198.51.100.0/24", "2001:db8:9::/48"))
	w.setIngress(empty, ingress(lab.ParseIPs("203.0.113.7", "2001:db8:1::7"), corev1.LoadBalancerIPModeVIP)...)
	doomed := w.service("doomed", ready(w.b1))
	proxy := w.start(flags...)
	w.settle()

	agreed := decode[compare.Report](w, w.runSluice(0, "compare", "-o", "json", "--settle=1m"))
	// In each family, web has 8, local and elsewhere 4, empty 6, doomed 2 and the sentinel 1.
	if agreed.Rules != where || agreed.Services != 6 || agreed.Frontends != 50 || agreed.Node != w.a.Name {
		w.Errorf("got %+v, want 6 Services and 50 frontends in %s", agreed, where)
	}
	i := slices.IndexFunc(agreed.Affected, func(a compare.Affected) bool {
		return a.Area == "TCP to a Service without endpoints"
	})
	if i < 0 || !slices.Equal(agreed.Affected[i].Services, []string{w.namespace + "/empty"}) {
		w.Errorf("the Services affected are %+v, want empty as the one without endpoints", agreed.Affected)
	}

	// A kube-proxy that has stopped keeps its old rules, as the packets show.
	proxy.Signal(syscall.SIGSTOP)
	defer proxy.Signal(syscall.SIGCONT)
	w.setEndpoints(web, w.a1.Endpoint, w.b2.Endpoint)
	w.update(web, sourceRanges("192.0.2.100/32", "192.0.2.200/32", "2001:db8::100/128"))
	w.remove(doomed)
	added := w.service("added", ready(w.a2))
	w.expect(w.client, clusterIP(web).over(lab.TCP).only(lab.IPv4), servedBy(w.a1, w.b1))
	w.expect(w.client, clusterIP(doomed).over(lab.TCP).only(lab.IPv4), servedBy(w.b1))

	stale := decode[compare.Report](w, w.runSluice(1, "compare", "-o", "json", "--settle=1s"))
	endpoint := func(pod *lab.Pod) string { return pod.IPs.Port(lab.IPv4, lab.TargetPort).String() }
	old := fmt.Sprintf("{forwarded [%s %s]}", endpoint(w.a1), endpoint(w.b1))
	current := fmt.Sprintf("{forwarded [%s %s]}", endpoint(w.a1), endpoint(w.b2))
	unknown := map[bool]string{false: "not-a-service", true: "dropped"}[where == "nftables"]
	for frontend, want := range map[string][]string{
		frontendOf(clusterIP(web)): {"web: " + old + " " + current},
		frontendOf(external):       {"web: " + old + " " + current},
		frontendOf(balancer):       {"web: " + old + " " + current, "web: {dropped []} " + current},
		frontendOf(clusterIP(doomed)): {fmt.Sprintf(": {forwarded [%s]} {not-a-service []}",
			endpoint(w.b1))},
		frontendOf(clusterIP(added)): {fmt.Sprintf("added: {%s []} {forwarded [%s]}", unknown,
			endpoint(w.a2))},
		frontendOf(clusterIP(empty)):                   nil,
		fmt.Sprint(web.Spec.Ports[0].NodePort, "/TCP"): {"web: " + old + " " + current},
	} {
		var got []string
		for _, d := range stale.Differences {
			if d.Frontend == frontend && d.Family == "IPv4" {
				got = append(got,
					fmt.Sprintf("%s: %v %v", strings.TrimPrefix(d.Service, w.namespace+"/"), d.KubeProxy, d.Sluice))
			}
		}
		if diff := cmp.Diff(want, got); diff != "" {
			w.Errorf("differences at %s (-want +got):\n%s", frontend, diff)
		}
	}
	w.expectPhrases(w.runSluice(1, "compare", "--settle=0"), "only here: "+endpoint(w.b1), "differences in")
	w.expectLagIsNoAlarm(proxy)
}

// expectLagIsNoAlarm lets a stopped kube-proxy catch up while compare runs.
func (w *world) expectLagIsNoAlarm(stopped *lab.Proxy) {
	binary, err := sluiceBinary()
	w.must(err)
	process, err := w.a.Start(w.a.Command(binary, "compare", "--settle=5m"), w.a.Dir)
	w.must(err)
	w.Cleanup(process.Kill)
	w.eventually(func() error {
		if !strings.Contains(process.Log(), "Checking them again") {
			return fmt.Errorf("compare has not begun to recheck:\n%s", process.Log())
		}
		return nil
	})
	stopped.Signal(syscall.SIGCONT)
	if status, err := process.Wait(patience); status != 0 || err != nil {
		w.Errorf("compare ends with %d, %v:\n%s", status, err, process.Log())
	}
}

func frontendOf(t target) string { return t.ips.Port(lab.IPv4, t.port).String() + "/TCP" }

func TestCompareNeedsAKubeProxy(t *testing.T) {
	t.Parallel()
	variant(t, "nft", sluiceBinary, lab.NFT, func(w *world) {
		w.awaitCommand(3, "no kube-proxy is visible", "compare")
		w.start()
		w.awaitCommand(3, "is Sluice", "compare")
	})
}

func TestCompareSaysAgreeOnlyWhileNoDeliberateDifferenceApplies(t *testing.T) {
	t.Parallel()
	variant(t, "nftables", upstreamBinary, lab.NFT, func(w *world) {
		expect := func(status int, agree bool, phrases ...string) {
			w.Helper()
			w.settle()
			out := w.runSluice(status, "compare")
			w.expectPhrases(out, phrases...)
			report := decode[compare.Report](w, w.runSluice(status, "compare", "-o", "json"))
			if strings.Contains(out, " agree") != agree || report.Agree != agree {
				w.Errorf("want agree to be %t, got %t and:\n%s", agree, report.Agree, out)
			}
		}
		web := w.exposed(ready(w.a1, w.b1))
		w.start("--proxy-mode=nftables")
		expect(0, true, "NodePorts: a socket holds each")

		w.update(web, affinity(60))
		expect(0, false, "1 minor deliberate difference", "one pod for all ports")

		w.iptables("-t", "nat", "-A", "PREROUTING", "-j", "CONNMARK", "--set-mark", "0x80")
		expect(1, false, "1 major deliberate difference", "IPv6, iptables-nft: -t nat -A PREROUTING -j CONNMARK")
	})
}
