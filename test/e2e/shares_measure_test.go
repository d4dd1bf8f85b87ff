//go:build measure

package e2e

import (
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/sluice/sluice/test/lab"
)

// These depend on how soon weights follow, and so need an idle machine. They run one at a time.

const arrivalPause = 20 * time.Millisecond

// arrive opens n connections, one after each pause. Each stays open for as many arrivals as
// lifetime says. It returns their endpoints, and at each arrival the members' open connections.
func (w *world) arrive(
	request lab.Request, members []member, n int, pause time.Duration, lifetime func(netip.Addr) int,
) (endpoints []netip.Addr, open [][]int) {
	w.Helper()
	index, counts := map[netip.Addr]int{}, make([]int, len(members))
	for i, m := range members {
		index[m.addr(lab.IPv4)] = i
	}
	ending := map[int][]func(){}
	for arrival := range n {
		flow, result := w.client.Open(request)
		w.Cleanup(flow.Close)
		w.must(result.Err)
		addr := result.Endpoint.Addr()
		endpoints, counts[index[addr]] = append(endpoints, addr), counts[index[addr]]+1
		end := arrival + lifetime(addr)
		ending[end] = append(ending[end], func() {
			flow.Close()
			counts[index[addr]]--
		})
		for _, closeFlow := range ending[arrival] {
			closeFlow()
		}
		open = append(open, slices.Clone(counts))
		time.Sleep(pause)
	}
	return endpoints, open
}

const forever = 1 << 20

func oneWorld(t *testing.T, name string, find func() (string, error), backend lab.Backend, play func(*world)) {
	t.Run(name, func(t *testing.T) {
		binary, err := find()
		if err != nil {
			t.Fatal(err)
		}
		play(newWorld(t, binary, backend))
	})
}

func TestMeasureHowLeastConnectionFollows(t *testing.T) {
	for _, backend := range lab.Backends {
		oneWorld(t, string(backend), sluiceBinary, backend, func(w *world) {
			members := w.replicas(3)
			joined := w.service("joined", members[:2], askForScheduler("least-connection"))
			request := firstRequest(clusterIP(joined), lab.IPv4)
			w.start()
			first, closeFirst := w.hold(request, 120)
			w.setEndpoints(joined, members...)
			w.settle()
			next, _ := w.arrive(request, members, 60, arrivalPause, func(netip.Addr) int { return forever })
			w.Logf("beside %v open connections, the next 60 went %v", countsOf(first, members), countsOf(next, members))
			if countsOf(next, members)[2] < 50 {
				w.Error("the new endpoint got under 50")
			}
			closeFirst()

			members = w.replicas(6)[3:]
			request = firstRequest(clusterIP(w.service("kept", members, askForScheduler("least-connection"))), lab.IPv4)
			w.settle()
			next, _ = w.arrive(request, members, 400, arrivalPause, func(addr netip.Addr) int {
				if addr == members[0].addr(lab.IPv4) {
					return forever
				}
				return 0
			})
			w.Logf("of which the first endpoint keeps its own, 400 connections went %v", countsOf(next, members))
			if countsOf(next, members)[0] >= 40 {
				w.Error("that endpoint got 40 or more")
			}
		})
	}
}

// TestMeasureTheSpreadOfOpenConnections gives the gap between the fullest and the emptiest of
// six endpoints, at about 100 open connections. In a guest it also runs kube-proxy with IPVS.
func TestMeasureTheSpreadOfOpenConnections(t *testing.T) {
	measure := func(scheduler string) func(*world) {
		return func(w *world) {
			const arrivals, warmUp = 600, 200
			if !lab.IsSluice(w.binary) {
				_, err := w.a.Run("modprobe", "-a", "ip_vs", "ip_vs_lc", "dummy")
				w.must(err)
			}
			all, requests := w.replicas(12), map[string]lab.Request{}
			kinds := []string{"long-lived", "mixed"}
			for i, kind := range kinds {
				request := firstRequest(clusterIP(w.service(kind, all[6*i:][:6])), lab.IPv4)
				request.Timeout = guestAnswer
				requests[kind] = request
			}
			proxy := w.launch(w.a, w.options("--proxy-mode=ipvs", "--ipvs-scheduler="+scheduler))
			w.must(proxy.WaitReady(w.Context(), 5*time.Minute))
			for i, kind := range kinds {
				random := rand.New(rand.NewPCG(1, 2))
				_, open := w.arrive(requests[kind], all[6*i:][:6], arrivals, arrivalPause, func(netip.Addr) int {
					if kind == "long-lived" {
						return int(100 * random.ExpFloat64())
					}
					return int(400*random.ExpFloat64()) * (random.IntN(3) / 2) // Two of three end at once.
				})
				sum, worst := 0, 0
				for _, counts := range open[warmUp:] {
					gap := slices.Max(counts) - slices.Min(counts)
					sum, worst = sum+gap, max(worst, gap)
				}
				w.Logf("%s: the gap is %.1f on average, and %d at worst", kind, float64(sum)/(arrivals-warmUp), worst)
			}
		}
	}
	if inGuest {
		oneWorld(t, "ipvs-lc", upstreamBinary, lab.NFT, measure("lc"))
	}
	oneWorld(t, "nftables-lc", sluiceBinary, lab.NFTables, measure("lc"))
	oneWorld(t, "nft-lc", sluiceBinary, lab.NFT, measure("lc"))
	oneWorld(t, "nftables-rr", sluiceBinary, lab.NFTables, measure("rr"))
}
