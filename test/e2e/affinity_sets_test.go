package e2e

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"

	"github.com/sluice/sluice/test/lab"
)

// A throng is more clients of a Service than the kernel's lists of recent clients hold.
type throng struct {
	w       *world
	to      target
	clients int
}

// visit returns the endpoint of each client, in all of the target's families.
func (t throng) visit() (endpoints []netip.Addr) {
	t.w.Helper()
	requests := t.to.over(lab.TCP).requests()
	slices.SortFunc(requests, func(a, b lab.Request) int { return a.To.Compare(b.To) })
	for _, request := range requests {
		request.Timeout, request.From = patience, clientRanges[lab.FamilyOf(request.To.Addr())].Addr()
		reached := make([]netip.Addr, t.clients)
		var group errgroup.Group
		group.SetLimit(16)
		for i := range reached {
			request.From = request.From.Next()
			own := request
			group.Go(func() error {
				result := t.w.outside.Ask(own)
				reached[i] = result.Endpoint.Addr()
				return result.Err
			})
		}
		t.w.must(group.Wait())
		endpoints = append(endpoints, reached...)
	}
	return endpoints
}

func (t throng) expectStillAt(endpoints []netip.Addr, when string) {
	t.w.Helper()
	if n := moved(endpoints, t.visit()); n > 0 {
		t.w.Errorf("%s: %d of %d clients moved", when, n, len(endpoints))
	}
}

// awaitSets waits until node a has some number of Sluice's ipsets, all with a text in their header.
// An endpoint has one for each of two ports and two families.
func (w *world) awaitSets(count int, header string) {
	w.Helper()
	w.eventually(func() error {
		listing, err := w.a.Run("ipset", "list", "-terse")
		if err == nil && (strings.Count(listing, "Name: SLUICE-") != count || strings.Count(listing, header) != count) {
			return fmt.Errorf("want %d sets with %q, got:\n%s", count, header, listing)
		}
		return err
	})
}

func TestAffinityHoldsThroughChangesOfTheServiceAndRestarts(t *testing.T) {
	iptablesScenario(t, func(w *world) {
		members := w.replicas(2)
		web := w.service("web", members, affinity(3600), asNodePort)
		w.addClientRanges()
		w.start("--proxy-mode=ipvs")
		clients := throng{w, clusterIP(web), 300}
		first := clients.visit()
		if got := slices.Compact(slices.SortedFunc(slices.Values(first), netip.Addr.Compare)); len(got) != 4 {
			w.Fatalf("the clients of both families were spread over %v", got)
		}
		// With one client more, round-robin by itself would give each the other endpoint.
		throng{w, clusterIP(web), 301}.visit()
		throng{w, nodePort(w.a, web), 300}.expectStillAt(first, "at the NodePort")

		w.proxies[w.a].Kill()
		w.start()
		clients.expectStillAt(first, "after a restart")
		w.start()
		w.expectSeries("sluice_writes_total", 0)

		w.update(web, affinity(7200))
		w.awaitSets(8, "timeout 7200")
		clients.expectStillAt(first, "with a longer time-out")

		w.setEndpoints(web, members[0])
		w.awaitSets(4, "hashsize 32768")
		alone := clients.visit()
		w.setEndpoints(web, members...)
		w.settle()
		clients.expectStillAt(alone, "after an endpoint came back")

		w.update(web, affinity(1))
		w.awaitSets(8, "timeout 1\n")
		time.Sleep(2 * time.Second)
		if n := moved(alone, clients.visit()); n < len(alone)/3 {
			w.Errorf("only %d clients moved after a shorter time-out had passed", n)
		}

		w.update(web, func(s *corev1.Service) {
			s.Spec.SessionAffinity, s.Spec.SessionAffinityConfig = corev1.ServiceAffinityNone, nil
		})
		w.awaitSets(0, "Name:")
	})
}

func TestTheSetsOfAffinityAreRepairedAndCleanedUp(t *testing.T) {
	iptablesScenario(t, func(w *world) {
		web := w.service("web", w.replicas(2), affinity(3600))
		w.addClientRanges()
		w.start()
		rules := w.tables("nat")
		w.whileFrozen(func() {
			w.eventually(func() error {
				w.flushFrozen("", "nat")
				_, err := w.a.Run("ipset", "destroy")
				return err
			})
		})
		w.awaitTables(rules, "nat")
		clients := throng{w, clusterIP(web), 300}
		clients.expectStillAt(clients.visit(), "after the repair")
		w.expectSeries("sluice_restore_failures_total cause=rejected", 0)

		w.start("--dataplane=nftables")
		w.awaitSets(0, "Name:")
		w.start()
		w.awaitSets(8, "Name:")
		w.must(w.proxies[w.a].Stop())
		_, err := w.a.Run(w.binary, "--cleanup")
		w.must(err)
		w.awaitSets(0, "Name:")
	})
}

func TestAffinityWithoutIPSet(t *testing.T) {
	iptablesScenario(t, func(w *world) {
		web := w.service("web", ready(w.a1, w.b1), affinity(3600))
		w.start()
		crowd := w.newCrowd(clusterIP(web))
		first := crowd.visit()
		w.startOn(w.a, w.lacking("set"))
		w.awaitLog(`lacks an iptables extension.*"set"`)
		w.awaitNoRules("SLUICE-[46]-")
		crowd.expectStillAt(first)
	})
}

func TestAffinityOnIPTablesHoldsManyClients(t *testing.T) {
	iptablesScenario(t, func(w *world) {
		web := w.service("web", w.replicas(2), affinity(3600))
		w.addClientRanges()
		w.start()
		w.must(w.a.Sysctl("net/netfilter/nf_conntrack_tcp_timeout_close=1"))
		// The sets are the same on both backends, so each takes one family.
		family := map[lab.Backend]lab.Family{lab.NFT: lab.IPv4, lab.Legacy: lab.IPv6}[w.backend]
		clients := throng{w, clusterIP(web).only(family), 1 << 16}
		clients.expectStillAt(clients.visit(), "at their second visit")
	})
}

func TestAffinityAndTheSourceHashInAUserNamespace(t *testing.T) {
	t.Parallel()
	binary, err := sluiceBinary()
	if err != nil {
		t.Fatal(err)
	}
	w := newWorldIn(t, lab.NewRootlessCluster, binary, lab.NFT)
	sticky := w.service("sticky", w.replicas(2), affinity(3600))
	hashed := w.service("hashed", ready(w.a1, w.b1), askForScheduler("source-hash"))
	w.addClientRanges()
	w.start()
	for _, service := range []*corev1.Service{sticky, hashed} {
		clients := throng{w, clusterIP(service), 300}
		clients.expectStillAt(clients.visit(), service.Name)
	}
}
