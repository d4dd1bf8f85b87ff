package conntrack

import (
	"slices"
	"testing"
	"time"
)

func TestPacerKeepsToItsShare(t *testing.T) {
	for _, cost := range []time.Duration{time.Millisecond, 40 * time.Millisecond, 250 * time.Millisecond} {
		var (
			p     pacer
			spent time.Duration
		)
		start := time.Now()
		now := start
		for now.Sub(start) < time.Hour {
			now = now.Add(p.rest(now) + cost)
			p.charge(now, cost, false)
			spent += cost
		}
		if share := spent.Seconds() / time.Hour.Seconds(); share < 0.019 || share > 0.021 {
			t.Errorf("passes of %v take %.3f of a core", cost, share)
		}
	}
}

func TestPacerRests(t *testing.T) {
	var p pacer
	now := time.Now()
	p.charge(now, 100*time.Millisecond, false)
	if got := p.rest(now); got != 0 {
		t.Errorf("rest after an isolated pass: %v", got)
	}
	p.charge(now, time.Minute, false)
	if got := p.rest(now); got != maxRest {
		t.Errorf("rest after a huge pass: %v", got)
	}

	now = now.Add(time.Hour)
	var rests []float64
	for _, failed := range []bool{true, true, true, true, true, true, true, false, true} {
		p.charge(now, 0, failed)
		rests = append(rests, p.rest(now).Seconds())
		now = now.Add(p.rest(now))
	}
	if want := []float64{0.5, 1, 2, 4, 8, 16, 20, 0, 0.5}; !slices.Equal(rests, want) {
		t.Errorf("rests after failures: %v, want %v", rests, want)
	}
}
