package failover

import (
	"testing"
	"time"

	"github.com/sluice/sluice/internal/model/liveness"
	"github.com/sluice/sluice/pkg/report"
)

func TestAnAnswerThatWasOnItsWayShowsNoLife(t *testing.T) {
	opened := time.Now()
	for _, c := range []struct {
		refused bool
		answer  time.Time
		want    bool
	}{
		{true, time.Time{}, false},
		{true, opened.Add(4 * time.Millisecond), false},
		{true, opened.Add(150 * time.Millisecond), true},
		{false, time.Time{}, false},
		{false, opened.Add(-time.Second), false},
		{false, opened.Add(-4 * time.Millisecond), true},
	} {
		if got := (&inquiry{opened: opened, refused: c.refused}).showsLife(c.answer); got != c.want {
			t.Errorf("refused %t, an answer %v after the complaint: got %t", c.refused, c.answer.Sub(opened), got)
		}
	}
}

func TestVerdicts(t *testing.T) {
	const silent, refused, brief = report.Silent, report.Refused, 200 * time.Millisecond
	for name, c := range map[string]struct {
		evidence
		want  liveness.Cause
		after time.Duration
		// certain says that no client needs to try the endpoint.
		certain bool
	}{
		"a dead node": {
			evidence{probe: silent, siblingAnswers: true, likeSibling: true, formerClient: true, hadClients: true},
			liveness.Dead, brief, true,
		},
		"a local process that has crashed": {
			evidence{probe: refused, local: true, siblingAnswers: true, hadClients: true}, liveness.Refusing, 0, true,
		},
		"an overloaded port": {
			evidence{probe: silent, addressLives: true, siblingAnswers: true, likeSibling: true},
			liveness.Silent, brief, true,
		},
		"a dead pod whose policy denies the probes": {
			evidence{probe: silent, servedElsewhere: true, formerClient: true, hadClients: true},
			liveness.Dead, brief, false,
		},
		"a dead pod with affinity, whose only sibling is local": {
			evidence{probe: silent, pinned: true, siblingAnswers: true, formerClient: true, hadClients: true},
			liveness.Dead, brief, false,
		},
		"a new client of a pod that had others": {
			evidence{probe: silent, siblingAnswers: true, likeSibling: true, hadClients: true},
			liveness.Dead, time.Second, false,
		},
		"the same, if it has answered those meanwhile": {
			evidence{probe: silent, siblingAnswers: true, likeSibling: true, hadClients: true, selective: true},
			liveness.Dead, 15 * time.Second, false,
		},
		"forged complaints":         {evidence: evidence{probe: report.Answered, likeSibling: true}},
		"a node without a socket":   {evidence: evidence{probe: report.NotDialled, likeSibling: true}},
		"a node without its uplink": {evidence: evidence{probe: silent, formerClient: true, hadClients: true}},
		"a denied client, beside a local sibling": {
			evidence: evidence{probe: silent, siblingAnswers: true, hadClients: true, formerClient: true},
		},
		"a slow DNS answer, if a policy denies the probes": {
			evidence: evidence{probe: silent, maybeLate: true, servedElsewhere: true, formerClient: true},
		},
		"UDP that only listens": {
			evidence: evidence{probe: silent, mute: true, addressLives: true, likeSibling: true, formerClient: true},
		},
		"the same, if a policy denies the probes": {
			evidence: evidence{probe: silent, mute: true, servedElsewhere: true, formerClient: true},
		},
	} {
		switch convicts := c.convicts(); {
		case convicts != (c.want != liveness.None):
			t.Errorf("%s: convicted is %v", name, convicts)
		case convicts && (c.cause() != c.want || c.patience() != c.after || c.evidence.certain() != c.certain):
			t.Errorf("%s: cause %d after %v, certain %v; want %d, %v and %v", name, c.cause(), c.patience(),
				c.evidence.certain(), c.want, c.after, c.certain)
		}
	}
}
