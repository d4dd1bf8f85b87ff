package iptables

import (
	"testing"
	"time"

	"github.com/sluice/sluice/internal/dataplane"
)

func TestWhenToWrite(t *testing.T) {
	now := time.Unix(1000, 0)
	in := func(seconds int) time.Time { return now.Add(time.Duration(seconds) * time.Second) }
	seen, unseen := dataplane.Backlog{Services: true}, dataplane.Backlog{Services: true, Unseen: true}
	for name, c := range map[string]struct {
		pace  pace
		in    situation
		want  step
		after int // seconds
	}{
		"nothing to do":                       {want: rest},
		"a new change is examined first":      {in: situation{Backlog: unseen}, want: examine},
		"withdrawals rest between themselves": {pace{withdrawAt: in(2), rewriteAt: in(10)}, situation{Backlog: unseen}, examine, 2},
		"a due rewrite need not wait for one": {pace{withdrawAt: in(2)}, situation{Backlog: unseen}, rewrite, 0},
		"an addition waits for the writer":    {pace{additions: true}, situation{Backlog: seen, notBefore: in(1)}, rewrite, 1},
		"and for the least period":            {pace{additions: true, rewriteAt: in(10)}, situation{Backlog: seen}, rewrite, 10},
		"evening a spread waits for more":     {pace{rebalanceAt: in(3)}, situation{Backlog: seen}, rewrite, 3},
		"a change of the node does not":       {pace{rebalanceAt: in(3)}, situation{Backlog: dataplane.Backlog{Node: true}}, rewrite, 0},

		"a removal on nft skips period and rest": {
			pace{cheapDeletes: true, urgent: true, rewriteAt: in(10)}, situation{Backlog: seen, notBefore: in(2)}, rewrite, 0,
		},
		"but not time after time": {
			pace{cheapDeletes: true, urgent: true, urgentAt: in(5), rewriteAt: in(10)}, situation{Backlog: seen, notBefore: in(2)}, rewrite, 2,
		},
		"nor a backoff": {pace{cheapDeletes: true, urgent: true}, situation{Backlog: seen, notBefore: in(4), failing: true}, rewrite, 4},
		"a removal on legacy leaves the lock its rest": {
			pace{urgent: true, rewriteAt: in(10)}, situation{Backlog: seen, notBefore: in(1)}, rewrite, 1,
		},

		"a repair skips the period":       {pace{rewriteAt: in(10)}, situation{unfinished: true}, rewrite, 0},
		"a failed write backs off":        {in: situation{Backlog: unseen, unfinished: true, notBefore: in(4)}, want: rewrite, after: 4},
		"unless its cause was set aside":  {pace{retryNow: true}, situation{unfinished: true, notBefore: in(4)}, rewrite, 0},
		"a blocking suspect is tried now": {in: situation{unfinished: true, blocked: true, notBefore: in(4)}, want: trial},

		"changes go before a trial":    {pace{trialAt: now, trialTook: time.Second}, situation{Backlog: seen, searching: true}, rewrite, 0},
		"until it has waited too long": {pace{trialAt: in(-4), trialTook: time.Second}, situation{Backlog: seen, searching: true}, trial, 0},
		"removals always do":           {pace{trialAt: in(-4), urgent: true}, situation{Backlog: seen, searching: true}, rewrite, 0},
		"a trial leaves the lock free": {pace{trialAt: in(1)}, situation{searching: true, garbage: true, notBefore: in(2)}, trial, 2},
		"a quarantine is retried":      {in: situation{quarantineAt: in(8)}, want: trial, after: 8},
		"those that passed come back":  {in: situation{returning: true}, want: rewrite},

		"garbage goes at once on nft":  {pace{cheapDeletes: true}, situation{Backlog: seen, garbage: true, notBefore: in(2)}, collect, 0},
		"on legacy changes go first":   {pace{garbageSince: in(-5)}, situation{Backlog: seen, garbage: true, notBefore: in(2)}, rewrite, 2},
		"but not for more than a time": {pace{garbageSince: in(-61)}, situation{Backlog: seen, garbage: true, notBefore: in(2)}, collect, 0},
	} {
		c.in.started = true
		if got, at := c.pace.next(c.in, now); got != c.want || !later(at, now).Equal(in(c.after)) {
			t.Errorf("%s: step %d in %v, want step %d in %d s", name, got, later(at, now).Sub(now), c.want, c.after)
		}
	}
	if got, _ := (pace{}).next(situation{unfinished: true, garbage: true}, now); got != rest {
		t.Errorf("step %d before the first lists", got)
	}
}
