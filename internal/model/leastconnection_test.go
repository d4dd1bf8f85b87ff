package model_test

import (
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"

	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/model/modeltest"
)

// A pool plays least-connection in rounds, within which the weights stay as they are.
type pool struct {
	*model.Resolved
	random   *rand.Rand
	loads    []model.Load
	received []int
	writes   int
}

func newPool(weights []string, open ...int) *pool {
	r := modeltest.Entry(modeltest.Service("web", "10.96.0.1"), weighing(weights...)...).Resolve(fromHere, nil)
	r.Scheduler = model.LeastConnection
	p := &pool{Resolved: r, random: rand.New(rand.NewPCG(1, 2)), received: make([]int, len(open))}
	for _, n := range open {
		p.loads = append(p.loads, model.Load{Open: n})
	}
	return p
}

var threeEqual = []string{":10.0.0.1,10.0.0.2,10.0.0.3"}

// round brings the weights up to date, closes all connections of some endpoints, and opens new ones.
func (p *pool) round(connections int, closing ...int) {
	port := &p.Ports[0]
	observed := model.Observed{Load: func(_ model.Protocol, e netip.AddrPort) model.Load {
		return p.loads[slices.Index(port.Cluster, e)]
	}}
	if imbalance, _ := p.Imbalance(observed); imbalance > 0 {
		p.Weigh(observed)
		p.writes++
	}
	for i, load := range p.loads {
		p.loads[i] = model.Load{Open: load.Open}
		if slices.Contains(closing, i) {
			p.loads[i] = model.Load{Ended: load.Open}
		}
	}
	for range connections {
		i, drawn := 0, p.random.IntN(port.ClusterWeights.Sum(port.Cluster))
		for ; drawn >= port.ClusterWeights.Of(port.Cluster[i]); i++ {
			drawn -= port.ClusterWeights.Of(port.Cluster[i])
		}
		p.loads[i].Open++
		p.loads[i].Opened++
		p.received[i]++
	}
}

func TestANewEndpointCatchesUpAndNoMore(t *testing.T) {
	for _, perRound := range []int{1, 5, 20} {
		p := newPool(threeEqual, 60, 60, 0)
		for range 60 / perRound {
			p.round(perRound)
		}
		if p.received[2] < 50 {
			t.Errorf("%d a round: the first 60 went %v", perRound, p.received)
		}
		for range 100 {
			p.round(perRound)
			open := []int{p.loads[0].Open, p.loads[1].Open, p.loads[2].Open}
			if slices.Max(open)-slices.Min(open) > 4+perRound {
				t.Fatalf("%d a round: the endpoints have %v", perRound, open)
			}
		}
	}
}

func TestAnEndpointThatKeepsItsConnectionsGetsFew(t *testing.T) {
	p := newPool(threeEqual, 0, 0, 0)
	for range 80 {
		p.round(5, 1, 2)
	}
	if p.received[0] >= 40 {
		t.Errorf("400 connections went %v", p.received)
	}
}

// Connections that end at once never show in the counts, so those alone must correct the weights.
func TestOldWeightsAreCorrectedOnlyIfTheyFavourAFullEndpoint(t *testing.T) {
	oneToTen := []string{"1:10.0.0.1", "10:10.0.0.2"}
	for _, tc := range []struct {
		slices        []string
		open, weights []int
		writes        int
	}{
		{threeEqual, []int{60, 0, 0}, []int{20, 40, 40}, 1},
		{threeEqual, []int{60, 0, 0}, []int{1, 120, 180}, 0},
		{oneToTen, []int{60, 100}, []int{30, 70}, 1},
		{oneToTen, []int{60, 601}, []int{1, 100}, 0},
	} {
		p := newPool(tc.slices, tc.open...)
		port := &p.Ports[0]
		port.ClusterWeights = model.Weights{}
		for i, e := range port.Cluster {
			port.ClusterWeights[e] = tc.weights[i]
		}
		p.round(0)
		if p.writes != tc.writes {
			t.Errorf("with %v open, the weights %v took %d writes, want %d", tc.open, tc.weights, p.writes, tc.writes)
		}
	}
}

func TestShortConnectionsDoNotMakeItSwing(t *testing.T) {
	p := newPool(threeEqual, 0, 0, 0)
	p.loads[0] = model.Load{Open: 3000, Opened: 3000, Ended: 3000}
	for round := range 50 {
		p.round(3000, 0, 1, 2)
		for _, load := range p.loads {
			if round >= 3 && (load.Open < 800 || load.Open > 1200) {
				t.Fatalf("round %d: the endpoints have %v", round, p.loads)
			}
		}
	}
	if p.writes > 5 {
		t.Errorf("a steady load took %d writes", p.writes)
	}
}

func TestOpenConnectionsFollowTheWeights(t *testing.T) {
	p := newPool([]string{"1:10.0.0.1", "3:10.0.0.2"}, 100, 0)
	for range 100 {
		p.round(7)
	}
	if got := p.loads[0].Open; got < 195 || got > 205 {
		t.Errorf("the endpoints have %v, want 200 and 600", p.loads)
	}
}

func TestAnIdleServiceGoesBackToNoWeights(t *testing.T) {
	p := newPool(threeEqual, 9, 0, 0)
	for range 5 {
		p.round(0, 0)
	}
	if weights := p.Ports[0].ClusterWeights; p.writes != 2 || weights != nil {
		t.Errorf("got %v after %d writes, want none after 2", weights, p.writes)
	}
}
