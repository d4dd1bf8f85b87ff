package model

import (
	"strings"
	"testing"
)

func TestAWishForASchedulerFallsBack(t *testing.T) {
	for _, c := range []struct {
		node   Scheduling
		asked  string
		want   Scheduler
		reason string
	}{
		{Scheduling{}, "", Random, ""},
		{Scheduling{}, " round-robin\n", RoundRobin, ""},
		{Scheduling{Default: RoundRobin}, "random", Random, ""},
		{Scheduling{}, "source-hash", SourceHash, ""},
		{Scheduling{Default: SourceHash}, "", SourceHash, ""},
		{Scheduling{Default: SourceHash}, "rr", SourceHash, "must be one of"},
		{Scheduling{}, strings.Repeat("round-robin", 1000), Random, "must be one of"},
	} {
		asked := askedScheduler(map[string]string{AnnotationScheduler: c.asked})
		got, reason := c.node.Choose(asked)
		if got != c.want || !strings.Contains(reason, c.reason) || (reason == "") != (c.reason == "") ||
			len(asked) > 32 {
			t.Errorf("%+v, asked for %q: got %v (%s), want %v (%s)", c.node, asked, got, reason, c.want, c.reason)
		}
	}
}
