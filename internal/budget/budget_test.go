package budget

import (
	"testing"
	"testing/synctest"
	"time"
)

func TestTheRestFollowsTheCost(t *testing.T) {
	const s = time.Second
	for name, c := range map[string]struct {
		budget *Budget
		costs  []time.Duration // of work that follows without a pause
		want   time.Duration
	}{
		"a tenth":                      {&Budget{Share: 0.1}, []time.Duration{s}, 9 * s},
		"no cost, no rest":             {&Budget{Share: 0.1}, []time.Duration{0}, 0},
		"rests add up":                 {&Budget{Share: 0.5}, []time.Duration{s, 2 * s}, 3 * s},
		"one rest is bounded":          {&Budget{Share: 0.1, MaxRest: 3 * s}, []time.Duration{s}, 3 * s},
		"and so is their sum":          {&Budget{Share: 0.1, MaxRest: 3 * s}, []time.Duration{s, s, s, s}, 6 * s},
		"a burst does not wait":        {&Budget{Share: 0.5, Burst: 5 * s}, []time.Duration{s, s}, 0},
		"what exceeds the burst waits": {&Budget{Share: 0.5, Burst: 5 * s}, []time.Duration{4 * s, 3 * s}, 2 * s},
	} {
		synctest.Test(t, func(t *testing.T) {
			var next time.Time
			for _, cost := range c.costs {
				time.Sleep(cost)
				next = c.budget.Spend(cost)
			}
			if got := max(0, time.Until(next)); got != c.want {
				t.Errorf("%s: a rest of %v, want %v", name, got, c.want)
			}
		})
	}
}
