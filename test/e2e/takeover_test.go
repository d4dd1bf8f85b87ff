package e2e

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"

	"github.com/sluice/sluice/test/lab"
)

// upstreamOptions runs the real kube-proxy on this world's backend.
func (w *world) upstreamOptions() lab.ProxyOptions {
	w.Helper()
	binary, err := upstreamBinary()
	w.must(err)
	options := w.options("--iptables-min-sync-period=0")
	options.Binary = binary
	return options
}

// addForeignRules plays a kubelet, a CNI plugin and an administrator. It returns
// a check that their rules are still the same.
func (w *world) addForeignRules() (expectUnchanged func()) {
	w.Helper()
	for _, rule := range []string{
		"-t mangle -N KUBE-IPTABLES-HINT",
		"-t nat -N KUBE-KUBELET-CANARY",
		"-t nat -N FOREIGN-HOSTPORTS",
		"-t nat -A FOREIGN-HOSTPORTS -p tcp --dport 9 -j KUBE-MARK-MASQ",
		"-t nat -A PREROUTING -m addrtype --dst-type LOCAL -j FOREIGN-HOSTPORTS",
		"-t filter -I INPUT -p tcp --dport 22 -m comment --comment FOREIGN -j ACCEPT",
		"-t filter -A FORWARD -p tcp --dport 25 -m comment --comment FOREIGN -j DROP",
	} {
		w.iptables(strings.Fields(rule)...)
	}
	read := func() map[string]lab.Rules {
		tables := w.tables("mangle", "nat", "filter")
		for name, rules := range tables {
			tables[name] = rules.Matching("FOREIGN|KUBELET|HINT")
		}
		return tables
	}
	before := read()
	return func() {
		w.Helper()
		if diff := cmp.Diff(before, read()); diff != "" {
			w.Errorf("other programs' rules changed (-before +after):\n%s", diff)
		}
	}
}

// addTreesAndBuckets adds Services that need Sluice's other kinds of chain.
func (w *world) addTreesAndBuckets() {
	w.Helper()
	manyPorts := func(s *corev1.Service) {
		for port := range int32(17) {
			s.Spec.Ports = append(s.Spec.Ports, corev1.ServicePort{Name: fmt.Sprint("p", port), Port: 1000 + port})
		}
	}
	w.service("wide", ready(w.b1), manyPorts)
	w.service("wide-empty", nil, manyPorts)
	large := sliceOf(w.bareService("large", func(s *corev1.Service) { s.Spec.Ports = s.Spec.Ports[:1] }), lab.IPv4)
	for i := range 129 {
		large.Endpoints = append(large.Endpoints,
			discoveryv1.Endpoint{Addresses: []string{fmt.Sprint("10.244.200.", i+1)}, NodeName: &w.b.Name})
	}
	w.putSlice(large)
}

func TestTakeoverAndRollback(t *testing.T) {
	iptablesScenario(t, func(w *world) {
		web := w.exposed(ready(w.a1, w.b1, w.b2), sourceRanges("192.0.2.0/24", "2001:db8::/64"))
		local := w.service("local", ready(w.a1, w.a2, w.b1), asNodePort, externalLocal)
		sticky := w.service("sticky", ready(w.a1, w.b1, w.b2), affinity(3600))
		empty := w.service("empty", nil, asNodePort)
		w.addTreesAndBuckets()
		w.startOn(w.a, w.upstreamOptions())
		expectForeignRules := w.addForeignRules()
		w.settle()
		upstreamNAT := w.tables("nat")

		load := w.newLoad()
		load.connect(w.client, clusterIP(web))
		load.connect(w.a1.Namespace, clusterIP(local))
		load.connect(w.a.Namespace, nodePort(w.a, web))
		load.connect(w.outside, balancer)
		load.connect(w.outside, nodePort(w.a, local))
		load.converse(w.client, clusterIP(web))
		load.converse(w.outside, nodePort(w.a, local))
		crowd := w.newCrowd(clusterIP(sticky))
		backends := crowd.visit()
		load.run()

		w.start()
		w.awaitNoRules(`^:KUBE-SEP-[A-Z2-7]{16}`)
		load.run()
		crowd.expectStillAt(backends)
		w.expect(w.outside, nodePort(w.a, local), servedBy(w.a1, w.a2))
		w.expect(w.outside, nodePort(w.a, empty), refused)
		expectForeignRules()
		for prefix, table := range map[string]string{"KUBE-SVC-0": "nat", "KUBE-SVC-8": "nat", "SLUICE-0": "filter"} {
			if len(w.rules(lab.IPv4, table).Matching("^:"+prefix)) == 0 {
				w.Errorf("there is no %s chain to roll back", prefix)
			}
		}

		w.startOn(w.a, w.upstreamOptions())
		load.expectOnly(lab.Served)
		crowd.expectStillAt(backends)
		w.awaitUpstreamNAT(upstreamNAT)
		expectForeignRules()

		// Nothing that Sluice left may keep upstream from serving later changes.
		w.setEndpoints(empty, w.b1.Endpoint)
		w.settle()
		w.expect(w.outside, nodePort(w.a, empty), masqueradedTo(w.b1))
	})
}

// awaitUpstreamNAT compares nat tables but for the order of Services in the two
// dispatch chains, which upstream leaves to chance.
func (w *world) awaitUpstreamNAT(want map[string]lab.Rules) {
	w.Helper()
	inOrder := cmp.Transformer("sorted", func(rules lab.Rules) []string {
		sorted := slices.Clone(rules)
		for _, chain := range []string{"-A KUBE-SERVICES ", "-A KUBE-NODEPORTS "} {
			first := slices.IndexFunc(sorted, func(line string) bool { return strings.HasPrefix(line, chain) })
			if first >= 0 {
				slices.Sort(sorted[first:][:len(rules.Matching("^"+chain))])
			}
		}
		return sorted
	})
	w.eventually(func() error {
		if diff := cmp.Diff(want, w.tables("nat"), inOrder); diff != "" {
			return fmt.Errorf("the nat table is not upstream's own (-want +got):\n%s", diff)
		}
		return nil
	})
}

func TestARestartRewritesNothing(t *testing.T) {
	iptablesScenario(t, func(w *world) {
		web := w.exposed(ready(w.a1, w.b1), externalLocal, sourceRanges("192.0.2.0/24"))
		w.service("sticky", ready(w.a1, w.b1, w.b2), affinity(3600))
		w.service("empty", nil, asNodePort)
		w.start()
		rules := w.tables("mangle", "nat", "filter")
		load := w.newLoad()
		load.connect(w.client, clusterIP(web))
		load.connect(w.outside, nodePort(w.a, web))

		w.must(w.proxies[w.a].Stop())
		load.run() // Rules outlive the process.
		options := w.options()
		var writes func() string
		options.PathFirst, writes = w.recordWrites()
		w.startOn(w.a, options).Kill()
		w.startOn(w.a, options)

		load.expectOnly(lab.Served)
		w.awaitTables(rules, "mangle", "nat", "filter")
		if got := writes(); got != "" {
			w.Errorf("restarts wrote:\n%s", got)
		}
		w.settle()
		if writes() == "" {
			w.Error("a real change was not recorded, so this scenario proves nothing")
		}
	})
}

// recordWrites returns a folder of wrappers for PathFirst, and a function that
// returns the changes that went through them.
func (w *world) recordWrites() (dir string, writes func() string) {
	w.Helper()
	dir = w.TempDir()
	record := filepath.Join(dir, "record")
	w.must(os.WriteFile(record, nil, 0o600))
	for _, family := range lab.Families {
		w.wrap(dir, family,
			fmt.Sprintf(`case "$*" in *--test*|*--version*) ;; *) tee -a '%s' | "$real" "$@"; exit ;; esac`, record))
	}
	return dir, func() string {
		data, err := os.ReadFile(record)
		w.must(err)
		return lab.Rules(strings.Split(string(data), "\n")).Matching(`^(:|-[ADFINRX] )`).String()
	}
}

func TestNothingIsWrittenBeforeTheFirstLists(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		web := w.service("web", ready(w.a1, w.b1), asNodePort)
		w.startOn(w.a, w.upstreamOptions())
		rules := w.tables("nat", "filter")

		w.view.Cut()
		w.launch(w.a, w.options())
		w.awaitStatus(lab.HealthURL+"/livez", http.StatusOK)
		load := w.newLoad()
		load.connect(w.outside, nodePort(w.a, web))
		w.awaitChecks(2)
		w.must(w.a.ExpectStatus(lab.HealthURL+"/readyz", http.StatusServiceUnavailable))
		w.awaitTables(rules, "nat", "filter")

		w.view.Resume()
		w.awaitStatus(lab.HealthURL+"/readyz", http.StatusOK)
		load.expectOnly(lab.Served)
	})
}

func TestCleanup(t *testing.T) {
	scenario(t, func(w *world) {
		w.exposed(ready(w.a1, w.b1), externalLocal, sourceRanges("192.0.2.0/24"))
		w.service("empty", nil, asNodePort)
		w.iptables("-A", "INPUT", "-p", "tcp", "--dport", "22", "-j", "ACCEPT")
		w.start()

		options := w.options("--cleanup")
		options.Kubeconfig = ""
		code, err := w.launch(w.a, options).Wait(patience)
		w.must(err)
		// Upstream also wants the tools of its other modes.
		if code != 0 && w.isSluice(w.a) {
			w.Errorf("exit code %d, want 0", code)
		}
		for name, rules := range w.tables("mangle", "nat", "filter") {
			// Kubelet shares KUBE-FIREWALL.
			if left := rules.Matching("KUBE-|SLUICE|^:services"); len(left) != len(rules.Matching("KUBE-FIREWALL")) {
				w.Errorf("%s still has:\n%s", name, left)
			}
		}
		guards := map[bool]int{true: 0, false: 1}[w.backend == lab.NFTables] // There it goes with the table.
		if len(w.rules(lab.IPv4, "filter").Matching("--dport 22|block incoming localnet")) != 1+guards {
			w.Errorf("want a foreign rule and the localhost guard to stay, got:\n%s", w.rules(lab.IPv4, "filter"))
		}
	})
}
