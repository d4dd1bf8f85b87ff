package conntrack

import (
	"slices"
	"testing"
	"testing/synctest"
	"time"
)

func TestPacerKeepsToItsShare(t *testing.T) {
	for _, cost := range []time.Duration{time.Millisecond, 40 * time.Millisecond, 250 * time.Millisecond} {
		synctest.Test(t, func(t *testing.T) {
			var spent time.Duration
			for p, start := newPacer(), time.Now(); time.Since(start) < time.Hour; spent += cost {
				time.Sleep(max(0, time.Until(p.next)) + cost)
				p.charge(cost, false)
			}
			if share := spent.Seconds() / time.Hour.Seconds(); share < 0.019 || share > 0.021 {
				t.Errorf("passes of %v take %.3f of a core", cost, share)
			}
		})
	}
}

func TestPacerRests(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := newPacer()
		p.charge(100*time.Millisecond, false)
		if got := time.Until(p.next); got != 0 {
			t.Errorf("rest after an isolated pass: %v", got)
		}
		p.charge(time.Minute, false)
		if got := time.Until(p.next); got != maxRest {
			t.Errorf("rest after a huge pass: %v", got)
		}

		time.Sleep(time.Hour)
		var rests []float64
		for _, failed := range []bool{true, true, true, true, true, true, true, false, true} {
			p.charge(0, failed)
			rests = append(rests, time.Until(p.next).Seconds())
			time.Sleep(time.Until(p.next))
		}
		if want := []float64{0.5, 1, 2, 4, 8, 16, 20, 0, 0.5}; !slices.Equal(rests, want) {
			t.Errorf("rests after failures: %v, want %v", rests, want)
		}
	})
}
