package dataset

import (
	"net/netip"
	"slices"
	"testing"

	"github.com/google/go-cmp/cmp"
)

func TestParseProfile(t *testing.T) {
	for text, want := range map[string]Profile{
		"10000x15": {10000, 150000, false}, "16400:120000": {16400, 120000, false}, "1x5000": {1, 5000, false},
		"5000x0": {5000, 0, false}, "10x2+affinity": {10, 20, true},
	} {
		if got, err := ParseProfile(text); err != nil || got != want || got.String() != text {
			t.Errorf("ParseProfile(%q) = %#v (%s), %v; want %#v", text, got, got, err, want)
		}
	}
	for _, text := range []string{
		"", "10", "x", "0x5", "5x-1", "5x1.5", "5x5x5", "50001x1", "1000x751", "99999999999x99999999999",
	} {
		if got, err := ParseProfile(text); err == nil {
			t.Errorf("ParseProfile(%q) = %v, want an error", text, got)
		}
	}
}

func TestGenerateGivesTheProfileWithoutDuplicates(t *testing.T) {
	c := Generate(Profile{Services: 16400, Endpoints: 120000})
	endpoints, local := 0, 0
	for _, s := range c.Services {
		endpoints += len(s.Endpoints())
	}
	seen, subnets := map[netip.Addr]bool{}, map[uint32]bool{}
	for _, s := range c.All() {
		subnets[number(s.IP)>>8] = true
		for i, address := range append([]netip.Addr{s.IP}, s.Endpoints()...) {
			if seen[address] || ServiceRange.Contains(address) != (i == 0) || PodRange.Contains(address) != (i > 0) {
				t.Fatalf("%s of %s is used twice or out of range", address, s.Name)
			}
			seen[address] = true
			if i > 0 && *s.endpoint(address).NodeName == LocalNode {
				local++
			}
		}
	}
	if len(c.Services) != 16400 || endpoints != 120000 {
		t.Errorf("got %d Services with %d endpoints", len(c.Services), endpoints)
	}
	if local < 10 || local > 40 {
		t.Errorf("%d endpoints are local, want about 120,000 / 5,000", local)
	}
	if len(subnets) < 3900 {
		t.Errorf("ClusterIPs are in %d of the range's 4,096 /24s, want nearly all", len(subnets))
	}
}

func TestSlicesHoldAtMost100(t *testing.T) {
	for endpoints, want := range map[int][]int{0: {0}, 100: {100}, 250: {100, 100, 50}} {
		var sizes []int
		for _, slice := range Generate(Profile{Services: 1, Endpoints: endpoints}).Services[0].Slices {
			sizes = append(sizes, len(slice.Object().Endpoints))
		}
		if !slices.Equal(sizes, want) {
			t.Errorf("%d endpoints are in slices of %v, want %v", endpoints, sizes, want)
		}
	}
}

func TestEveryProxyGetsTheSameDataAndChurn(t *testing.T) {
	profile := Profile{Services: 5, Endpoints: 10}
	a, b := Generate(profile), Generate(profile)
	for range 2000 {
		sliceA, nextA := a.Churn()
		sliceB, nextB := b.Churn()
		if slices.Equal(nextA, sliceA.Endpoints) || len(nextA) == 0 || len(nextA) > maxSliceEndpoints {
			t.Fatalf("churn turned %v into %v", sliceA.Endpoints, nextA)
		}
		sliceA.Endpoints, sliceB.Endpoints = nextA, nextB
	}
	for i, s := range a.All() {
		other := b.All()[i]
		diff := cmp.Diff(s.Object(), other.Object()) + cmp.Diff(s.Slices[0].Object(), other.Slices[0].Object())
		if diff != "" {
			t.Fatal(diff)
		}
	}
}
