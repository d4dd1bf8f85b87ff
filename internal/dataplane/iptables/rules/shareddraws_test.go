package rules

import (
	"fmt"
	"maps"
	"math"
	"math/rand/v2"
	"net/netip"
	"reflect"
	"slices"
	"strings"
	"testing"

	"golang.org/x/net/bpf"

	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/plan"
	"github.com/sluice/sluice/pkg/ipfamily"
)

var ipv6 = Options{Policy: plan.Policy{Family: ipfamily.IPv6}}

func address6(format string, numbers ...any) netip.Addr {
	return netip.MustParseAddr(fmt.Sprintf(format, numbers...))
}

func pods6(service, n int) (set []netip.AddrPort) {
	for i := range n {
		set = append(set, netip.AddrPortFrom(address6("fd00:%x::%x", service, i+1), 80))
	}
	return set
}

func putHashed(set *Ruleset, service, endpoints int) {
	name, v := model.Name{Name: fmt.Sprint("s", service)}, Version{}
	if endpoints > 0 {
		port := model.Port{ServicePort: model.ServicePort{Protocol: model.TCP}, Cluster: pods6(service, endpoints)}
		v = Even(&model.Resolved{
			Service: &model.Service{Name: name}, ClusterIP: address6("fd96::%x", service),
			Scheduler: model.SourceHash, Ports: []model.Port{port},
		})
	}
	set.Set(name, v)
}

func TestServicesShareTheirBPFPrograms(t *testing.T) {
	const services, endpoints = 1000, 15
	set, programs := New(ipv6, plan.NodePortAddresses{}), 0
	for i := range services {
		putHashed(set, i, endpoints)
	}
	for _, texts := range set.Chains() {
		programs += strings.Count(strings.Join(texts, "\n"), "-m bpf")
	}
	t.Log(programs)
	if programs > 5*services {
		t.Errorf("%d Services have %d programs", services, programs)
	}
}

func TestASharedChainStaysUntilItsLastUserGoes(t *testing.T) {
	set, sizes, dice := New(ipv6, plan.NodePortAddresses{}), map[int]int{}, rand.New(rand.NewPCG(1, 2))
	for range 200 {
		service := dice.IntN(30)
		sizes[service] = dice.IntN(4) * 5
		putHashed(set, service, sizes[service])
	}
	fresh := New(ipv6, plan.NodePortAddresses{})
	for service, endpoints := range sizes {
		putHashed(fresh, service, endpoints)
	}
	if got, want := set.Chains(), fresh.Chains(); !reflect.DeepEqual(got, want) {
		t.Errorf("after changes there are %d chains, and %d after a start", len(got), len(want))
	}
}

// winners6 runs the programs of a set's draws for each client.
func winners6(t *testing.T, set []netip.AddrPort, clients []netip.Addr) []netip.AddrPort {
	won := make([]netip.AddrPort, len(clients))
	for _, d := range ipv6.hashDraws(set, nil) {
		program := []bpf.Instruction{bpf.RetConstant{Val: 1}}
		if d.matches != "" {
			program = nil
		}
		for _, text := range strings.Split(d.matches, ",")[1:] {
			var raw bpf.RawInstruction
			if _, err := fmt.Sscanf(text, "%d %d %d %d", &raw.Op, &raw.Jt, &raw.Jf, &raw.K); err != nil {
				t.Fatal(err)
			}
			program = append(program, raw.Disassemble())
		}
		vm, err := bpf.NewVM(program)
		if err != nil {
			t.Fatal(err)
		}
		header := make([]byte, 8, 40)
		for i, client := range clients {
			if won[i].IsValid() {
				continue
			}
			if verdict, _ := vm.Run(append(header, client.AsSlice()...)); verdict != 0 {
				won[i] = d.endpoint
			}
		}
	}
	return won
}

func TestIPv6ClientsOfEveryKindAreSpreadEvenly(t *testing.T) {
	const n, endpoints = 15_000, 15
	dice := rand.New(rand.NewPCG(1, 2))
	for kind, client := range map[string]func(i int) netip.Addr{
		"SLAAC": func(int) netip.Addr {
			return address6("2001:db8::211:22ff:fe%02x:%x", dice.IntN(256), dice.IntN(1<<16))
		},
		"pods":     func(i int) netip.Addr { return address6("fd00:10:244:%x::%x", i/100, i%100) },
		"one host": func(i int) netip.Addr { return address6("2001:db8:%x::1", i) },
	} {
		clients, shares := make([]netip.Addr, n), map[netip.AddrPort]int{}
		for i := range clients {
			clients[i] = client(i)
		}
		for _, e := range winners6(t, pods6(0, endpoints), clients) {
			shares[e]++
		}
		counts := slices.Sorted(maps.Values(shares))
		// Chance alone makes a difference of 3% on average.
		t.Log(kind, counts)
		if len(counts) != endpoints || counts[0] < 880 || counts[endpoints-1] > 1120 {
			t.Errorf("%s: the endpoints got %v clients", kind, counts)
		}
	}
}

func TestFewIPv6ClientsLeaveAnEndpointThatStays(t *testing.T) {
	const services = 20
	clients := make([]netip.Addr, 500)
	for i := range clients {
		clients[i] = address6("2001:db8::%x", i)
	}
	for _, n := range []int{3, 5, 10, 15, 40} {
		mean, most := 0.0, 0.0
		for service := range services {
			set, moved := pods6(service, n), 0.0
			before := winners6(t, set, clients)
			for i, e := range winners6(t, set[1:], clients) {
				if e != before[i] && before[i] != set[0] {
					moved += 1 / float64(len(clients))
				}
			}
			mean, most = mean+moved/services, math.Max(most, moved)
		}
		t.Logf("%d endpoints: %.3f on average, at most %.3f", n, mean, most)
		if mean > 0.05 {
			t.Errorf("%d endpoints: %.3f of the clients moved on average, want under 5%%", n, mean)
		}
	}
}
