package e2e

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"testing"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"

	"github.com/sluice/sluice/test/lab"
)

// replicas returns n endpoints, for all of which pod b1 answers.
func (w *world) replicas(n int) (members []member) {
	w.Helper()
	w.must(w.b1.Attract(netip.MustParsePrefix("10.245.0.0/16")))
	w.must(w.b1.Attract(netip.MustParsePrefix("fd00:10:245::/64")))
	for i := range n {
		ips := lab.ParseIPs(fmt.Sprintf("10.245.%d.%d", i/200, 1+i%200), fmt.Sprintf("fd00:10:245::%x", 1+i))
		members = append(members, func(family lab.Family) discoveryv1.Endpoint {
			return discoveryv1.Endpoint{Addresses: []string{ips[family].String()}, NodeName: &w.b.Name}
		})
	}
	return members
}

// The ranges of many clients, behind the outside host.
var clientRanges = map[lab.Family]netip.Prefix{
	lab.IPv4: netip.MustParsePrefix("100.64.0.0/14"), lab.IPv6: netip.MustParsePrefix("2001:db8:3::/64"),
}

func (w *world) addClientRanges() {
	w.Helper()
	for _, prefix := range clientRanges {
		w.must(w.outside.AnswerFor(prefix))
	}
}

// endpointsOfClients returns where each of the first n clients lands.
func (w *world) endpointsOfClients(n int, request lab.Request) (endpoints []netip.Addr) {
	w.Helper()
	request.From = clientRanges[lab.FamilyOf(request.To.Addr())].Addr()
	for range n {
		request.From = request.From.Next()
		result := w.outside.Ask(request)
		if result.Err != nil {
			w.Fatalf("%s to %s: %s", request.From, request, result)
		}
		endpoints = append(endpoints, result.Endpoint.Addr())
	}
	return endpoints
}

func moved(before, after []netip.Addr) (clients int) {
	for i := range before {
		if before[i] != after[i] {
			clients++
		}
	}
	return clients
}

func TestRoundRobinGivesEachEndpointItsTurn(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		members := w.replicas(7)
		web, plain := w.service("web", members), w.service("plain", members, askForScheduler("random"))
		w.start("--proxy-mode=ipvs")
		turns := func(request lab.Request, endpoints int) []int {
			counts := map[netip.AddrPort]int{}
			for range 20 * endpoints {
				result := w.client.Ask(request)
				w.must(result.Err)
				counts[result.Endpoint]++
			}
			return slices.Collect(maps.Values(counts))
		}
		for _, request := range clusterIP(web).requests() {
			if got := turns(request, 7); !slices.Equal(got, slices.Repeat([]int{20}, 7)) {
				w.Errorf("%s: the endpoints got %v connections, want 20 each", request, got)
			}
		}
		// Chance does that once in a million runs.
		if got := turns(clusterIP(plain).requests()[0], 7); slices.Equal(got, slices.Repeat([]int{20}, 7)) {
			w.Error("a Service that asks for random was served in turn")
		}
	})
}

func TestSourceHashIsTheSameOnEveryNodeAndMovesFewClients(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		const clients = 1500
		members := w.replicas(10)
		web := w.service("web", members, asNodePort, askForScheduler("source-hash"))
		w.addClientRanges()
		w.start()
		w.start()
		w.expectSeries("sluice_writes_total", 0)
		w.startOn(w.b, w.options())

		for _, family := range lab.Families {
			w.setEndpoints(web, members...)
			w.settle()
			via := func(node *lab.Node, protocol corev1.Protocol) lab.Request {
				return nodePort(node, web).only(family).over(protocol).requests()[0]
			}
			before := w.endpointsOfClients(clients, via(w.a, lab.TCP))
			if n := moved(before[:200], w.endpointsOfClients(200, via(w.b, lab.UDP))); n > 0 {
				w.Errorf("%s: %d clients get another endpoint on the other node", family, n)
			}
			shares := map[netip.Addr]int{}
			for _, endpoint := range before {
				shares[endpoint]++
			}
			// The nftables plane's table is coarser.
			counts := slices.Sorted(maps.Values(shares))
			if w.backend != lab.NFTables &&
				(len(counts) != 10 || counts[0] < clients*7/100 || counts[9] > clients*13/100) {
				w.Errorf("%s: ten endpoints got %v clients", family, counts)
			}
			client := clientRanges[family].Addr()
			for _, reached := range before[:20] {
				client = client.Next()
				got, err := explain(w.proxies[w.a], via(w.a, lab.TCP), client)
				w.must(err)
				if len(got.Endpoints) != 1 || got.Endpoints[0].Address.Addr() != reached {
					w.Errorf("explain names %+v, and the client reached %s", got.Endpoints, reached)
				}
			}

			for _, gone := range []int{0, 4, 9} {
				w.setEndpoints(web, slices.Delete(slices.Clone(members), gone, gone+1)...)
				w.settle()
				own := shares[netip.MustParseAddr(members[gone](family).Addresses[0])]
				n := moved(before, w.endpointsOfClients(clients, via(w.a, lab.TCP)))
				if n < own || n-own >= clients/20 {
					w.Errorf("%s: %d of %d clients moved when an endpoint left with %d, want under 5%% more", family, n,
						clients, own)
				}
			}
		}
	})
}

func TestTheSourceHashOfALargeServiceAndWithoutTheClusterMatch(t *testing.T) {
	iptablesScenario(t, func(w *world) {
		members := w.replicas(300)
		web := w.service("web", members, askForScheduler("source-hash"))
		w.addClientRanges()
		for _, options := range []lab.ProxyOptions{w.options(), w.lacking("cluster")} {
			w.setEndpoints(web, members...)
			w.startOn(w.a, options)
			clients := throng{w, clusterIP(web), 300}
			first := clients.visit()
			// By chance about 190 are reached in each family.
			if got := len(slices.Compact(slices.SortedFunc(slices.Values(first), netip.Addr.Compare))); got < 340 {
				w.Errorf("%d clients reached only %d endpoints", len(first), got)
			}
			w.setEndpoints(web, members[1:]...)
			w.settle()
			if n := moved(first, clients.visit()); n >= len(first)/20 {
				w.Errorf("%d of %d clients moved when one endpoint left", n, len(first))
			}
		}
	})
}
