package model_test

import (
	"fmt"
	"math/rand/v2"
	"testing"

	"github.com/sluice/sluice/internal/model"
	mt "github.com/sluice/sluice/internal/model/modeltest"
)

var updatedNames = []string{"a", "b", "c"}

func randomUpdate(r *rand.Rand) *model.Update {
	u := &model.Update{}
	for range r.IntN(5) {
		name := updatedNames[r.IntN(len(updatedNames))]
		actions := []func(){
			u.ReplaceServices, u.ReplaceEndpointSlices,
			func() { u.SetService(mt.Service(name, "10.96.0.1")) },
			func() { u.SetService(mt.Service(name, "None")) },
			func() { u.SetEndpointSlice(mt.Slice(name, "10.0.0.1")) },
			func() { u.DeleteService(mt.Namespace, name) },
			func() { u.DeleteEndpointSlice(mt.Namespace, name) },
			func() { u.SetNode(mt.Node()) },
			func() { u.SetNode(nil) },
		}
		actions[r.IntN(len(actions))]()
	}
	return u
}

func contents(s *model.Store) string {
	text := fmt.Sprintf("complete=%t node=%t", s.Complete(), s.Node() != nil)
	for _, name := range updatedNames {
		e := s.Entry(model.Name{Namespace: mt.Namespace, Name: name})
		text += fmt.Sprintf(", %s: service=%t unproxied=%t slices=%d", name, e.Service != nil, e.Unproxied,
			len(e.Slices))
	}
	return text
}

func TestMergedUpdatesActAsTheyWouldInTurn(t *testing.T) {
	for seed := range uint64(2000) {
		r := rand.New(rand.NewPCG(seed, 0))
		inTurn, atOnce, earlier, merged := model.NewStore(), model.NewStore(), randomUpdate(r), &model.Update{}
		inTurn.Apply(earlier)
		atOnce.Apply(earlier)
		for range 4 {
			u := randomUpdate(r)
			inTurn.Apply(u)
			merged.Merge(u)
		}
		atOnce.Apply(merged)
		if contents(atOnce) != contents(inTurn) {
			t.Fatalf("seed %d:\nmerged:  %s\nin turn: %s", seed, contents(atOnce), contents(inTurn))
		}
	}
}
