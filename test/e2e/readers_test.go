package e2e

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"

	"github.com/sluice/sluice/test/debian"
	"github.com/sluice/sluice/test/lab"
)

// Network plugins bring their own iptables, often an old one, and list the
// tables that they share with Sluice. One rule that such a release cannot read
// makes it refuse the whole table.
func TestEveryIPTablesReadsWhatEveryOtherWrote(t *testing.T) {
	t.Parallel()
	for _, writer := range debian.Suites {
		for _, backend := range lab.IPTablesBackends {
			variant(t, string(backend)+"-"+writer.IPTables, sluiceBinary, backend, func(w *world) {
				web, last := w.everyKindOfService()
				w.startWrapped(w.toolsOf(writer).Bin())
				w.awaitLog(`Using iptables.*version="` + writer.IPTables + `"`)
				w.expect(w.client, clusterIP(web), servedBy(w.a1, w.b1))
				w.expect(w.outside, at(w.a.IPs, last).over(lab.TCP), masqueradedTo(w.b2))

				for _, family := range lab.Families {
					want := w.listWith(writer, family)
					for _, reader := range debian.Suites {
						// Later releases store a port or a mark as a native comparison, in
						// anybody's rules. 1.8.7 shows such a rule without that match.
						got, lossy := w.listWith(reader, family), reader == debian.Bullseye && writer != reader &&
							backend == lab.NFT
						if diff := cmp.Diff(want, got); len(got) != len(want) || diff != "" && !lossy {
							w.Errorf("%s: iptables %s reads other rules (-written +read):\n%s", family, reader.IPTables,
								diff)
						}
					}
				}
				if backend == lab.NFT {
					w.expectOnlyOldExpressions()
				}
				w.expectSeries("sluice_degraded_features", 0)
				w.expectFailoverListedBy(writer)

				// Releases differ in how they print a rule, which must not pass for a change.
				w.startWrapped(w.toolsOf(writer).Bin())
				if written := w.metrics().Sum("sluice_writes_total", "kind=rewrite"); written > 0 {
					w.Errorf("a restart wrote %v times, want it to keep the rules that it found", written)
				}
			})
		}
	}
}

// Failover's table is there in every mode, so an old nft must cope with it.
func (w *world) expectFailoverListedBy(suite debian.Suite) {
	w.Helper()
	ruleset, err := w.a.Run(w.toolsOf(suite).Program("nft"), "list", "ruleset")
	if err != nil || !strings.Contains(ruleset, "table ip6 sluice-failover") {
		w.Errorf("that release's nft cannot list failover's table: %v\n%s", err, ruleset)
	}
}

func (w *world) toolsOf(suite debian.Suite) debian.Bundle {
	w.Helper()
	tools, err := suite.Tools()
	w.must(err)
	return tools
}

// everyKindOfService returns a plain Service, and the last of enough NodePorts
// for rules that pick among ranges of them.
func (w *world) everyKindOfService() (web *corev1.Service, lastNodePort int32) {
	w.Helper()
	web = w.exposed(ready(w.a1, w.b1), sourceRanges("192.0.2.0/24", "2001:db8::/64"))
	w.service("local", ready(w.a1, w.b1), asLoadBalancer, externalLocal, internalLocal, affinity(60))
	w.service("elsewhere", ready(w.b1), asNodePort, externalLocal, internalLocal)
	w.service("empty", nil, asNodePort)
	w.service("sctp", ready(w.b1), asNodePort, func(s *corev1.Service) {
		s.Spec.Ports = lab.Service("", "", "", corev1.ProtocolSCTP).Spec.Ports
	})
	var crowd []member
	for i := range 40 {
		crowd = append(crowd, vanished(i+1))
	}
	w.service("large", crowd)
	manyPorts := func(s *corev1.Service) {
		port := s.Spec.Ports[0]
		s.Spec.Ports = nil
		for i := range int32(45) {
			port.Name, port.Port = fmt.Sprint("p", i), 1000+7*i
			s.Spec.Ports = append(s.Spec.Ports, port)
		}
	}
	w.service("many-empty", nil, asNodePort, manyPorts)
	return web, w.service("many", ready(w.b2), asNodePort, manyPorts).Spec.Ports[44].NodePort
}

// listWith returns the rules of all tables as a release saves them, once it has
// shown that it can list them too.
func (w *world) listWith(suite debian.Suite, family lab.Family) []string {
	w.Helper()
	run := func(suffix string, args ...string) string {
		w.Helper()
		out, err := w.a.Run(w.toolsOf(suite).Program(w.backend.Tool(family, suffix)), args...)
		w.must(err)
		// Saving fails in this way, with the status 0.
		if strings.Contains(out, "incompatible") {
			w.Fatalf("iptables %s: %s", suite.IPTables, out)
		}
		return out
	}
	saved := lab.Rules(strings.Split(run("-save"), "\n"))
	var listed []string
	for _, table := range saved.Matching(`^\*`) {
		run("", "-w", "-t", table[1:], "-n", "-L")
		listed = append(listed, strings.Split(run("", "-w", "-t", table[1:], "-S"), "\n")...)
	}
	rules := saved.Matching("^-A ")
	if got := len(lab.Rules(listed).Matching("^-A ")); got != len(rules) || len(rules.Matching("-j DNAT")) == 0 {
		w.Fatalf("iptables %s lists %d rules, and saves:\n%s", suite.IPTables, got, rules)
	}
	for i, rule := range rules {
		rules[i] = strings.TrimSpace(rule) // 1.8.7 ends some in a space.
	}
	slices.Sort(rules)
	return rules
}

var nativeExpression = regexp.MustCompile(`(?m)^\s*\[ (\w+) `)

// expectOnlyOldExpressions checks node a's rules against what iptables 1.8.7
// knows. "match" and "target" are the wrappers of iptables' own extensions.
func (w *world) expectOnlyOldExpressions() {
	w.Helper()
	allowed := []string{
		"payload", "meta", "cmp", "bitwise", "counter", "immediate", "lookup", "limit", "match", "target",
	}
	var dump string
	for _, family := range []string{"ip", "ip6"} {
		for _, table := range ownedTables {
			rules, err := w.a.Run(w.toolsOf(debian.Trixie).Program("nft"),
				"--debug=netlink", "list", "table", family, table)
			w.must(err)
			dump += rules
		}
	}
	found := nativeExpression.FindAllStringSubmatch(dump, -1)
	if len(found) == 0 {
		w.Fatalf("nft shows no expression:\n%s", dump)
	}
	for _, expression := range found {
		if !slices.Contains(allowed, expression[1]) {
			w.Fatalf("a rule uses the expression %q, want only %v", expression[1], allowed)
		}
	}
}
