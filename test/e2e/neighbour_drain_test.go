//go:build neighbours

package e2e

import (
	"fmt"
	"testing"
	"time"

	"github.com/sluice/sluice/internal/dataplane/takeover/ipvs"
	"github.com/sluice/sluice/pkg/report"
	"github.com/sluice/sluice/test/lab"
)

// awaitWeight waits until the one real server of a TCP frontend on node a has a weight.
func (s *site) awaitWeight(to target, want int) {
	s.Helper()
	for _, request := range to.requests() {
		s.eventually(func() error {
			var services []ipvs.VirtualService
			s.must(s.a.Do(func() (err error) {
				services, err = ipvs.Read(nil)
				return err
			}))
			for _, v := range services {
				f := v.Frontend
				same := f.Addr == request.To.Addr() && f.Port == request.To.Port() && f.Protocol.String() == "tcp"
				if same && len(v.Servers) == 1 && v.Servers[0].Weight == want {
					return nil
				}
			}
			return fmt.Errorf("want the weight %d at %s, got %+v", want, request, services)
		})
	}
}

func (s *site) drainingSince() time.Time {
	s.Helper()
	return s.awaitFullReport("a drain", func(status report.Status) bool { return status.Drain != nil }).Drain.Since
}

// The last release gives every real server the weight 0, which kube-proxy 1.25 never raises.
// hack/test-neighbours.sh runs this with that kube-proxy, in a guest.
func TestNeighbourRollbackInADrainThatTheLastReleaseBegan(t *testing.T) {
	atSite(t, "swap", modeIPVS, func(s *site) {
		web := clusterIP(s.service("web", ready(s.b1))).over(lab.TCP)
		flapping := s.service("flapping", ready(s.b2))
		toFlapping := clusterIP(flapping).over(lab.TCP)
		run := func(options lab.ProxyOptions) { s.runEverywhere(trial{}, options) }

		run(s.upstreamOptions())
		load := s.newLoad()
		load.converse(s.client, web)
		load.converse(s.client, toFlapping)
		load.connectInTurn(s.client, web)
		run(s.optionsOfRelease(lastRelease))
		s.awaitWeight(web, 0)
		began := s.drainingSince()

		s.Log("the upgrade")
		run(s.options())
		s.awaitWeight(web, 1)
		if since := s.drainingSince(); !since.Equal(began) {
			s.Errorf("the upgrade moved the start of the drain from %v to %v", began, since)
		}

		s.Log("IPVS gives no new connection to an endpoint that is not ready")
		s.setEndpoints(flapping, as(s.b2, notReady))
		s.awaitWeight(toFlapping, 0)
		for _, from := range []*lab.Namespace{s.client, s.a.Namespace} {
			s.becomes(lab.Refused, from, toFlapping.only(lab.IPv4))
		}
		s.setEndpoints(flapping, s.b2.Endpoint)
		s.awaitWeight(toFlapping, 1)

		s.Log("the rollback, from a Sluice that had no time to tidy up")
		s.proxies[s.a].Kill()
		run(s.upstreamOptions())
		s.is(lab.Served, s.client, web, toFlapping)

		s.Log("a second swap")
		run(s.options())
		if since := s.drainingSince(); !since.After(began) {
			s.Errorf("a new drain counts from %v, as the one before", since)
		}
		load.expectOnly(lab.Served)
	})
}
