package nftables

import (
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/sluice/sluice/internal/dataplane/nftables/layout"
	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/test/lab"
)

// wide returns a Service with the ports 80 to 89, and with external and load-balancer
// addresses that are the ClusterIPs of the Services numbered from 100 on.
func wide(addresses, ranges int, affinity int32, pods ...int) *model.Resolved {
	r := service(0, pods...)
	r.Service.AffinitySeconds = affinity
	for i := 1; i < 10; i++ {
		port := r.Ports[0]
		port.Name, port.Port = string(rune('a'+i)), uint16(80+i)
		r.Ports, r.Service.Ports = append(r.Ports, port), append(r.Service.Ports, port.ServicePort)
	}
	for i := range addresses / 2 {
		r.ExternalIPs = append(r.ExternalIPs, service(100+i).ClusterIP)
		r.LoadBalancerIPs = append(r.LoadBalancerIPs, service(100+addresses/2+i).ClusterIP)
	}
	r.RestrictsSources = ranges > 0
	for i := range ranges {
		r.SourceRanges = append(r.SourceRanges, netip.PrefixFrom(address(10, i<<16), 16))
	}
	return r
}

func TestAServiceCostsTheSumOfItsParts(t *testing.T) {
	const addresses, ports, ranges, endpoints = 100, 10, 256, 1000
	// With affinity, an endpoint has a slot, a token and two links.
	for affinity, each := range map[int32]int{0: 1, 3600: 4} {
		n := newNode(t)
		n.open(0)
		empty := n.write(service(1)).Size[layout.Table]
		size := n.write(wide(addresses, ranges, affinity, span(0, endpoints)...)).Size[layout.Table] - empty
		const rules = 150 // for each port
		if limit := ports*(2*addresses+each*endpoints+rules) + ranges + addresses; size > limit {
			t.Errorf("affinity %d: %d rules and elements, want at most %d", affinity, size, limit)
		}
		result := n.write(wide(addresses, ranges, affinity, span(0, endpoints-1)...))
		if written := result.Written[layout.Table]; result.Transactions != 1 || written > ports*each {
			t.Errorf("affinity %d: a removal took %d changes in %d transactions", affinity, written,
				result.Transactions)
		}
		n.write(wide(addresses, ranges, affinity, 7))
		for _, number := range []int{0, 100, 100 + addresses - 1} {
			n.expect(number, 7)
		}
	}
}

func TestAServiceThatLosesItsClusterIPKeepsItsOtherAddresses(t *testing.T) {
	n := newNode(t)
	n.open(0)
	loser, winner := wide(4, 0, 0, 1), service(0, 2)
	winner.Service.Name.Name = "first"
	n.write(loser)
	n.write(winner)
	n.expect(0, 2)
	n.expect(101, 1)

	moved := service(1, 2)
	moved.Service = winner.Service
	n.write(moved)
	n.expect(0, 1)
	n.expect(101, 1)
}

func TestARestartReadsBackEveryFrontendsEndpoints(t *testing.T) {
	for _, affinity := range []int32{0, 3600} {
		n := newNode(t)
		n.open(0)
		n.write(wide(4, 0, affinity, 1, 2), service(1, 3))
		n.open(0)
		adopted, err := n.plane.Read(t.Context())
		n.must(err)
		for f, claim := range n.plan.Frontends() {
			if got := adopted.Endpoints[f]; !slices.Equal(got, claim.Port.Cluster) {
				t.Errorf("affinity %d: %v had %v, want %v", affinity, f, got, claim.Port.Cluster)
			}
		}
	}
}

// visitAll gives a Service with affinity these pods, and returns the endpoint of each of many clients.
func (n *node) visitAll(pods ...int) (endpoints []netip.AddrPort) {
	n.Helper()
	if n.plan.Counts().Services == 0 {
		n.must(n.client.Attract(netip.MustParsePrefix("13.0.0.0/16")))
	}
	r := service(0, pods...)
	r.Service.AffinitySeconds = 3600
	n.write(r)
	for i := range 300 {
		result := n.client.Ask(lab.Request{To: netip.AddrPortFrom(r.ClusterIP, 80), From: address(13, 1+i)})
		if !model.Contains(r.Ports[0].Cluster, result.Endpoint) {
			n.Fatalf("a connection was %s, want it served by an endpoint", result)
		}
		endpoints = append(endpoints, result.Endpoint)
	}
	return endpoints
}

// Among that many endpoints, each bucket of tokens has several.
func TestClientsStayWhileAServiceWithAffinityGrowsAndShrinks(t *testing.T) {
	n := newNode(t)
	n.open(0)
	before := n.visitAll(span(1, 3)...)
	for _, pods := range [][]int{span(1, 3000), span(1500, 1500), span(1500, 5000), span(2500, 9)} {
		after := n.visitAll(pods...)
		for i, e := range before {
			if e != after[i] && model.Contains(service(0, pods...).Ports[0].Cluster, e) {
				t.Errorf("a client moved from %v to %v", e, after[i])
			}
		}
		before = after
	}
}

// The datagrams are dropped before conntrack keeps their flow, so each is a first packet.
func TestNoFirstPacketSlipsThroughWhileAServiceChangesItsForm(t *testing.T) {
	n := newNode(t)
	n.open(0)
	forms := []func(*model.Resolved){
		func(*model.Resolved) {},
		func(r *model.Resolved) { r.Service.AffinitySeconds = 3600 },
		func(r *model.Resolved) { r.Ports[0].NodePort = 30080 },
		func(r *model.Resolved) { r.Service.AffinitySeconds, r.Ports[0].NodePort = 3600, 30080 },
	}
	write := func(round int) {
		r := service(0, span(round, 2)...)
		r.Ports[0].Protocol = model.UDP
		forms[round%len(forms)](r)
		n.write(r)
	}
	write(0)
	_, err := n.Run("nft", `table ip count {
		counter served {}
		counter slipped {}
		chain output {
			type filter hook output priority 10
			ip daddr 11.0.0.0/8 counter name served drop
			udp sport 9 counter name slipped drop
		}
	}`)
	n.must(err)
	var socket *net.UDPConn
	n.must(n.Do(func() (err error) {
		socket, err = net.ListenUDP("udp4", &net.UDPAddr{Port: 9})
		return err
	}))
	defer socket.Close()

	var done atomic.Bool
	var flood sync.WaitGroup
	flood.Go(func() {
		for to := netip.AddrPortFrom(service(0).ClusterIP, 80); !done.Load(); {
			_, _ = socket.WriteToUDPAddrPort(nil, to) // It reports each drop.
		}
	})
	defer done.Store(true)
	for round := range 100 {
		write(1 + round)
	}
	done.Store(true)
	flood.Wait()
	for name, wantNone := range map[string]bool{"served": false, "slipped": true} {
		counter, err := n.Run("nft", "list counter ip count "+name)
		n.must(err)
		if strings.Contains(counter, "packets 0 ") != wantNone {
			t.Error(counter)
		}
	}
}

func TestAnEndpointThatReturnsTakesNoClientsBack(t *testing.T) {
	n := newNode(t)
	n.open(0)
	n.visitAll(1, 2, 3)
	before := n.visitAll(1, 2)
	time.Sleep(50 * time.Millisecond) // Forgetting takes a moment.
	if after := n.visitAll(1, 2, 3); !slices.Equal(before, after) {
		t.Errorf("clients moved:\nfrom %v\n  to %v", before, after)
	}
}

// BenchmarkWideService has 100 addresses, 10 ports and 1,000 endpoints, of which one comes and goes.
func BenchmarkWideService(b *testing.B) {
	for name, affinity := range map[string]int32{"plain": 0, "affinity": 3600} {
		b.Run(name, func(b *testing.B) {
			n := newNode(b)
			n.open(0)
			load := n.write(wide(100, 0, affinity, span(0, 1000)...)).Duration
			var changes time.Duration
			for i := 0; b.Loop(); i++ {
				changes += n.write(wide(100, 0, affinity, span(1-i%2, 999+i%2)...)).Duration
			}
			b.ReportMetric(0, "ns/op") // It has the rests between writes.
			b.ReportMetric(load.Seconds(), "s/load")
			b.ReportMetric(1000*changes.Seconds()/float64(b.N), "ms/change")
		})
	}
}
