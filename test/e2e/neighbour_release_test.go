//go:build neighbours

package e2e

import (
	"testing"

	"github.com/sluice/sluice/test/lab"
)

func TestNeighbourRelease(t *testing.T) {
	neighbourScenario(t, everyMode, func(s *site) trial {
		web := s.exposed(ready(s.a1, s.b1))
		return trial{
			check: func() { s.is(lab.Served, s.client, clusterIP(web)) },
			traffic: func(l load) {
				l.connect(s.client, clusterIP(web))
				l.converse(s.outside, balancer)
			},
		}
	})
}
