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
var clientRanges = map[lab.Family]netip.Prefix{lab.IPv4: netip.MustParsePrefix("100.64.0.0/14"), lab.IPv6: netip.MustParsePrefix("2001:db8:3::/64")}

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
	backendScenario(t, lab.NFTables, func(w *world) {
		const clients = 1500
		members := w.replicas(10)
		web := w.service("web", members, asNodePort, askForScheduler("source-hash"))
		w.addClientRanges()
		w.start()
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
			got, err := explain(w.proxies[w.a], via(w.a, lab.TCP), clientRanges[family].Addr().Next())
			if w.must(err); len(got.Endpoints) != 1 || got.Endpoints[0].Address.Addr() != before[0] {
				w.Errorf("explain names %+v, and the client reached %s", got.Endpoints, before[0])
			}

			for _, gone := range []int{0, 4, 9} {
				w.setEndpoints(web, slices.Delete(slices.Clone(members), gone, gone+1)...)
				w.settle()
				if n := moved(before, w.endpointsOfClients(clients, via(w.a, lab.TCP))); n < clients/20 || n > clients*15/100 {
					w.Errorf("%s: %d of %d clients moved when one of ten endpoints left, want 5%% to 15%%", family, n, clients)
				}
			}
		}
	})
}
