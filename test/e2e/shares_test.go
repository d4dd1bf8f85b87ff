package e2e

import (
	"fmt"
	"math"
	"net/netip"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/sluice/sluice/pkg/report"
	"github.com/sluice/sluice/test/lab"
)

func annotated(key, value string) edit {
	return func(s *corev1.Service) {
		if s.Annotations == nil {
			s.Annotations = map[string]string{}
		}
		s.Annotations[key] = value
	}
}

// setWeighted gives a Service one more slice in each family, which has a weight.
func (w *world) setWeighted(service *corev1.Service, suffix, weight string, members ...member) {
	w.Helper()
	for _, family := range lab.Families {
		slice := sliceOf(service, family, members...)
		slice.Name, slice.Annotations = slice.Name+"-"+suffix, map[string]string{"sluice/weight": weight}
		w.putSlice(slice)
	}
}

func (m member) addr(family lab.Family) netip.Addr {
	return netip.MustParseAddr(m(family).Addresses[0])
}

// countsOf returns how many of the endpoints are each of the members.
func countsOf(endpoints []netip.Addr, members []member) []int {
	counts := make([]int, len(members))
	for i, m := range members {
		addr := m.addr(lab.FamilyOf(endpoints[0]))
		for _, e := range endpoints {
			if e == addr {
				counts[i]++
			}
		}
	}
	return counts
}

// expectShares has new clients connect, and wants the members to get them by these weights. By
// Bernstein's inequality, chance alone breaks one of its bounds less than once in 10^9 times.
func (w *world) expectShares(request lab.Request, members []member, weights ...float64) {
	w.Helper()
	const clients, logOdds = 500, 21.5
	counts, sum := countsOf(w.endpointsOfClients(clients, request), members), 0.0
	for _, weight := range weights {
		sum += weight
	}
	for i, weight := range weights {
		p := weight / sum
		allowed := logOdds/3 + math.Sqrt(logOdds*logOdds/9+2*logOdds*clients*p*(1-p))
		if math.Abs(float64(counts[i])-clients*p) > allowed || (counts[i] == 0) != (p == 0) {
			w.Errorf("%s: the endpoints got %v connections, want them by the weights %v", request, counts, weights)
			return
		}
	}
}

func firstRequest(to target, family lab.Family) lab.Request {
	return to.only(family).over(lab.TCP).requests()[0]
}

// explainShares returns what node a says of a frontend.
func (w *world) explainShares(request lab.Request) report.Frontend {
	w.Helper()
	answer, err := lab.Query[report.Explanation](w.proxies[w.a], "explain", request.String())
	w.must(err)
	return answer.Frontends[0]
}

// awaitShares waits until explain gives the members these shares, within a hundredth.
func (w *world) awaitShares(request lab.Request, members []member, shares ...float64) (why []string) {
	w.Helper()
	w.eventually(func() error {
		endpoints := w.explainShares(request).Endpoints
		why = make([]string, len(members))
		for i, m := range members {
			var e report.Endpoint
			addr := m.addr(lab.FamilyOf(request.To.Addr()))
			at := slices.IndexFunc(endpoints, func(e report.Endpoint) bool { return e.Address.Addr() == addr })
			if at >= 0 {
				e = endpoints[at]
			}
			why[i] = e.Why
			if math.Abs(e.Share-shares[i]) > 0.01 {
				return fmt.Errorf("explain says of %s: %+v, want the shares %v", request, endpoints, shares)
			}
		}
		return nil
	})
	return why
}

func TestSlicesWeighTheirEndpoints(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		members := w.replicas(3)
		w.addClientRanges()
		weighted := func(name string, edits ...edit) *corev1.Service {
			service := w.service(name, members[:1], edits...)
			w.setWeighted(service, "heavy", "4", members[1])
			w.setWeighted(service, "none", "0", members[2])
			return service
		}
		web, turns := weighted("web"), weighted("turns", askForScheduler("round-robin"))
		sticky, hashed := weighted("sticky", affinity(3600)), weighted("hashed", askForScheduler("source-hash"))
		local := w.service("local", ready(w.a1, w.b1), asNodePort, externalLocal)
		w.setWeighted(local, "heavy", "4", ready(w.a2, w.b2)...)
		w.start()

		v4, v6 := firstRequest(clusterIP(web), lab.IPv4), firstRequest(clusterIP(web), lab.IPv6)
		w.expectShares(v4, members, 1, 4, 0)
		w.expectShares(firstRequest(clusterIP(turns), lab.IPv6), members, 1, 4, 0)
		w.expectShares(firstRequest(clusterIP(hashed), lab.IPv4), members, 1, 4, 0)
		w.expectShares(firstRequest(clusterIP(sticky), lab.IPv6), members, 1, 4, 0)
		w.expectShares(firstRequest(nodePort(w.a, local), lab.IPv4), ready(w.a1, w.a2, w.b1, w.b2), 1, 4, 0, 0)
		if why := w.awaitShares(v6, members, 0.2, 0.8, 0); !slices.Equal(why, []string{"weight 1", "weight 4", ""}) {
			w.Errorf("explain gives the reasons %q", why)
		}
		if left := w.explainShares(v4).LeftOut; len(left) != 1 || left[0].Reason != report.ZeroWeight {
			w.Errorf("explain leaves out %v, want one for its weight", left)
		}

		// A flow stays with an endpoint whose weight becomes 0.
		w.setEndpoints(web)
		w.settle()
		flow, first := w.client.Open(lab.Request{Protocol: lab.UDP, To: v4.To})
		defer flow.Close()
		w.must(first.Err)
		w.setWeighted(web, "none", "1", members[2])
		w.setWeighted(web, "heavy", "0", members[1])
		w.settle()
		w.expectShares(v4, members, 0, 0, 1)
		if again := flow.Ask(); again.Endpoint != first.Endpoint {
			w.Errorf("a flow to %s was then %s", first.Endpoint, again)
		}
		w.setWeighted(web, "none", "0", members[2])
		w.settle()
		w.expectShares(v6, members, 0, 1, 1)
	})
}

func TestWrongSharesAreReportedOnceAndIgnored(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		members := w.replicas(2)
		w.addClientRanges()
		web := w.service("web", members[:1], annotated("sluice/slow-start", "a while"))
		proxy, request := w.start(), firstRequest(clusterIP(web), lab.IPv4)
		expectReports := func(want int) {
			w.Helper()
			w.settle()
			status, err := lab.Query[report.Status](proxy, "status")
			w.must(err)
			if notes := w.explainShares(request).Notes; len(status.SchedulerFallbacks) != want || len(notes) != want {
				w.Errorf("status has %v and explain %q, want %d each", status.SchedulerFallbacks, notes, want)
			}
		}
		w.setWeighted(web, "odd", "1001")
		w.setWeighted(web, "odd", "1001", members[1])
		expectReports(3) // The Service, and a slice in each family.
		w.expectShares(request, members, 1, 1)
		if n := strings.Count(proxy.Log(), "An annotation has a wrong value"); n != 3 {
			w.Errorf("%d wrong values were logged, want 3", n)
		}
		w.setWeighted(web, "odd", "2", members[1])
		expectReports(1)
	})
}

func TestASlowStartWarmsNewEndpointsUp(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		members := w.replicas(3)
		w.addClientRanges()
		slow := w.service("slow", members[:1], annotated("sluice/slow-start", "24h"))
		quick := w.service("quick", members[:1], annotated("sluice/slow-start", "2s"))
		v4, v6 := firstRequest(clusterIP(slow), lab.IPv4), firstRequest(clusterIP(slow), lab.IPv6)
		w.start()
		w.setEndpoints(slow, members[:2]...)
		w.setEndpoints(quick, members[:2]...)
		if why := w.awaitShares(v4, members, 10./11, 1./11, 0); why[1] != "slow start at 10%" {
			w.Errorf("explain gives the reasons %q", why)
		}
		w.expectShares(v4, members, 10, 1, 0)

		warm := firstRequest(clusterIP(quick), lab.IPv6)
		w.awaitShares(warm, members, 0.5, 0.5, 0)
		w.expectShares(warm, members, 1, 1, 0)

		w.setEndpoints(slow, members[1:]...)
		w.awaitShares(v6, members, 0, 0.5, 0.5) // All are new.
		w.setEndpoints(slow, members...)
		w.start()
		w.expectShares(v6, members, 1, 1, 1)
	})
}

// awaitFirstShunned waits until only the first member has open connections, and gets next to no new
// ones. How the others share is left open: least-connection makes no write for a small difference.
func (w *world) awaitFirstShunned(request lab.Request, first member, open int) {
	w.Helper()
	addr := first.addr(lab.FamilyOf(request.To.Addr()))
	w.eventually(func() error {
		endpoints := w.explainShares(request).Endpoints
		wrong := func(e report.Endpoint) bool {
			if e.Address.Addr() == addr {
				return e.Open != open || e.Share > max(0.05, 2/float64(open))+0.01
			}
			return e.Open != 0 || e.Share < 0.1
		}
		if len(endpoints) < 2 || slices.ContainsFunc(endpoints, wrong) {
			return fmt.Errorf("explain says of %s: %+v, want %s shunned with %d open", request, endpoints, addr, open)
		}
		return nil
	})
}

// hold opens connections, and returns their endpoints and what closes them.
func (w *world) hold(request lab.Request, n int) (endpoints []netip.Addr, closeAll func()) {
	w.Helper()
	var flows []*lab.Flow
	closeAll = func() {
		for _, flow := range flows {
			flow.Close()
		}
	}
	w.Cleanup(closeAll)
	for range n {
		flow, result := w.client.Open(request)
		flows, endpoints = append(flows, flow), append(endpoints, result.Endpoint.Addr())
		w.must(result.Err)
	}
	return endpoints, closeAll
}

// No bound here depends on how soon the weights follow. Those that do are in shares_measure_test.go.
func (w *world) playLeastConnection(to target, web *corev1.Service, family lab.Family, flags ...string) {
	members, request := w.replicas(3), firstRequest(to, family)
	w.start(flags...)
	var closeSecond func()
	for i := range 2 {
		w.setEndpoints(web, members[i])
		w.awaitShares(request, members[i:i+1], 1)
		_, closeSecond = w.hold(request, 60)
	}
	w.setEndpoints(web, members...)
	w.start(flags...)
	if why := w.awaitShares(request, members, 0, 0, 1); !slices.Equal(why, []string{"60 open", "60 open", "0 open"}) {
		w.Errorf("after a restart, explain gives the reasons %q", why)
	}
	// Each misses with a chance of 1 in 150, and so 7 of them do once in 10^9 runs.
	endpoints, closeThird := w.hold(request, 30)
	if counts := countsOf(endpoints, members); counts[2] < 24 {
		w.Errorf("beside two endpoints with 60 connections each, 30 more went %v", counts)
	}

	closeSecond()
	closeThird()
	w.awaitFirstShunned(request, members[0], 60)
	w.addClientRanges()
	if counts := countsOf(w.endpointsOfClients(400, request), members); counts[0] >= 40 {
		w.Errorf("beside an endpoint that keeps its connections, 400 short ones went %v", counts)
	}
}

func TestLeastConnectionFillsTheEmptiestEndpoints(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		web := w.service("web", nil, askForScheduler("least-connection"))
		w.playLeastConnection(clusterIP(web), web, lab.IPv4)
	})
}

func TestModeIPVSWithLCIsLeastConnection(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		web := w.service("web", nil, asNodePort)
		w.playLeastConnection(nodePort(w.a, web), web, lab.IPv6, "--proxy-mode=ipvs", "--ipvs-scheduler=lc")
	})
}

func TestLeastConnectionWithoutConntrackEvents(t *testing.T) {
	backendScenario(t, lab.NFTables, func(w *world) {
		w.must(w.a.Sysctl("net/netfilter/nf_conntrack_events=0"))
		web := w.service("web", nil, askForScheduler("least-connection"), affinity(3600))
		members, request := w.replicas(2), firstRequest(clusterIP(web), lab.IPv4)
		w.setEndpoints(web, members[0])
		w.addClientRanges()
		w.start()
		_, closeAll := w.hold(request, 20)
		w.setEndpoints(web, members...)
		w.awaitFirstShunned(request, members[0], 20)
		if counts := countsOf(w.endpointsOfClients(100, request), members); counts[0] > 20 {
			w.Errorf("beside an endpoint with 20 connections, 100 new clients went %v", counts)
		}
		closeAll()
		w.awaitShares(request, members, 0.5, 0.5)
	})
}

func TestRoundRobinStaysEvenUnderChurn(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		members := w.replicas(9)
		web := w.service("web", members[:8], askForScheduler("round-robin"))
		request := firstRequest(clusterIP(web), lab.IPv4)
		w.addClientRanges()
		w.start()
		var endpoints []netip.Addr
		for change := range 40 {
			n := 9 - change%2
			w.putSlice(sliceOf(web, lab.IPv4, members[:n]...))
			w.awaitShares(request, members[:n], slices.Repeat([]float64{1 / float64(n)}, n)...)
			endpoints = append(endpoints, w.endpointsOfClients(3, request)...)
		}
		// No chance is involved: see TestTurnsStayEvenUnderChurn.
		if counts := countsOf(endpoints, members); slices.Min(counts[:8]) < 9 || slices.Max(counts) > 19 {
			w.Errorf("the endpoints got %v connections, want about 14 for each of the first 8", counts)
		}
	})
}

// On nftables the count runs on through such changes. Steps of the start would cancel it out.
func TestRoundRobinRunsOnThroughSmallChanges(t *testing.T) {
	backendScenario(t, lab.NFTables, func(w *world) {
		members := w.replicas(14)
		web := w.service("web", members[:13], askForScheduler("round-robin"))
		request := firstRequest(clusterIP(web), lab.IPv4)
		w.addClientRanges()
		w.start()
		var endpoints []netip.Addr
		for change := range 12 {
			n := 14 - change%2
			w.putSlice(sliceOf(web, lab.IPv4, members[:n]...))
			w.awaitShares(request, members[13:], float64(n-13)/14)
			endpoints = append(endpoints, w.endpointsOfClients(5, request)...)
		}
		if counts := countsOf(endpoints, members); slices.Min(counts[:13]) < 2 || slices.Max(counts) > 7 {
			w.Errorf("the endpoints got %v connections, want about 4 for each of the first 13", counts)
		}
	})
}

// On iptables-legacy a write for any Service starts the counts of all Services again.
func TestRoundRobinStaysEvenWhileOtherServicesChange(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		members := w.replicas(4)
		web, other := w.service("web", members, askForScheduler("round-robin")), w.service("other", members[:2])
		w.addClientRanges()
		w.start()
		var endpoints []netip.Addr
		for change := range 12 {
			w.putSlice(sliceOf(other, lab.IPv4, members[change%2]))
			w.awaitShares(firstRequest(clusterIP(other), lab.IPv4), members[change%2:][:1], 1)
			endpoints = append(endpoints, w.endpointsOfClients(1, firstRequest(clusterIP(web), lab.IPv4))...)
		}
		if counts := countsOf(endpoints, members); slices.Min(counts) < 1 || slices.Max(counts) > 6 {
			w.Errorf("the endpoints got %v connections, want about 3 each", counts)
		}
	})
}

// Addresses decide all here, so no run differs from another.
func TestTheSourceHashMovesFewClientsAtAnySize(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		const clients = 600
		members := w.replicas(33)
		web := w.service("web", nil, askForScheduler("source-hash"))
		w.addClientRanges()
		w.start()
		for i, n := range []int{3, 33} {
			family := lab.Families[i]
			visit := func(members []member) []netip.Addr {
				w.setEndpoints(web, members...)
				w.settle()
				return w.endpointsOfClients(clients, firstRequest(clusterIP(web), family))
			}
			before := visit(members[:n])
			if others := moved(before, visit(members[1:n])) - countsOf(before, members)[0]; others >= clients/20 {
				w.Errorf("%s: %d of %d clients left endpoints that stayed, when one of %d went",
					family, others, clients, n)
			}
		}
	})
}

func TestEverySchedulerServesThroughAnUpgradeAndBack(t *testing.T) {
	play := func(w *world, release string) {
		members, served := ready(w.a1, w.b1, w.b2), w.newLoad()
		turns := w.service("turns", members, askForScheduler("round-robin"))
		hashed := w.service("hashed", members, askForScheduler("source-hash"), asNodePort)
		least := w.service("least", members[:2], askForScheduler("least-connection"))
		w.setWeighted(least, "heavy", "4", members[2])
		sticky := w.service("sticky", members, askForScheduler("round-robin"), affinity(3600))
		w.startOn(w.a, w.optionsOfRelease(release))
		for _, to := range []target{clusterIP(turns), clusterIP(hashed), clusterIP(least), nodePort(w.a, hashed)} {
			served.connect(w.outside, to)
		}
		crowd := w.newCrowd(clusterIP(sticky))
		backends := crowd.visit()
		served.run()
		w.start()
		served.run()
		crowd.expectStillAt(backends)
		w.startOn(w.a, w.optionsOfRelease(release))
		served.expectOnly(lab.Served)
	}
	t.Run("last", func(t *testing.T) { sluiceScenario(t, func(w *world) { play(w, lastRelease) }) })
	t.Run("previous", func(t *testing.T) { backendScenario(t, lab.NFT, func(w *world) { play(w, previousRelease) }) })
}
