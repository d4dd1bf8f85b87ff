package bench

import (
	"context"
	"errors"
	"net/netip"

	"github.com/sluice/sluice/test/scale/dataset"
	"github.com/sluice/sluice/test/scale/results"
)

// rollTraffic is the connections a second to the rolling Service. One second's
// worth is also the window in which their spread is judged.
const rollTraffic = 500

// measureRoll replaces all endpoints of the profile's first Service within Options.Churn.
func (s *session) measureRoll(ctx context.Context) error {
	if err := s.awaitQuiet(ctx); err != nil {
		return err
	}
	big := s.data.Services[0]
	size := len(big.Endpoints())
	stopTraffic := s.traffic(rollTraffic, func() netip.Addr { return big.IP })
	_, err := s.runChurn(ctx,
		churn{duration: s.Churn, update: s.roller(big), gauges: s.data.Gauges, lag: results.RollLag})
	seen, errTraffic := stopTraffic()
	if err := errors.Join(err, errTraffic); err != nil {
		return err
	}
	var reached []netip.Addr
	for _, r := range seen {
		s.forwarded(r)
		reached = append(reached, r.Endpoint)
	}
	s.add(results.RollSpread, results.Concentration(reached, rollTraffic, size))
	// Once a later change has shown, the whole rollout is in.
	if _, err := s.timeChange(ctx, "", s.replacement()); err != nil {
		return err
	}
	if err := s.awaitQuiet(ctx); err != nil {
		return err
	}
	return s.measureSpread(big)
}

// roller returns the update that replaces the oldest endpoints of each slice in turn.
func (s *session) roller(service *dataset.Service) func(context.Context) error {
	updates := s.updatesIn(s.Churn)
	perSlice := max(1, (updates-updates/markerEvery)/len(service.Slices))
	next := 0
	return func(ctx context.Context) error {
		slice := service.Slices[next%len(service.Slices)]
		next++
		n := (len(slice.Endpoints) + perSlice - 1) / perSlice
		return s.api.setEndpoints(ctx, slice, s.data.Turn(slice, n, n))
	}
}

func (s *session) measureSpread(service *dataset.Service) error {
	current := map[netip.Addr]bool{}
	for _, endpoint := range service.Endpoints() {
		current[endpoint] = true
	}
	var reached []netip.Addr
	stale := 0
	err := s.node.client.Do(func() error {
		for range max(2, s.Connects) {
			r, err := s.node.server.Probe(service.IP, answerTimeout)
			if err != nil {
				return err
			}
			if !s.forwarded(r) {
				return errors.New("a connection to the rolled Service reached no endpoint")
			}
			if !current[r.Endpoint] {
				stale++
			}
			reached = append(reached, r.Endpoint)
		}
		return nil
	})
	if err == nil {
		s.add(results.RollSpreadAfter, results.Concentration(reached, len(reached), len(current)))
		s.add(results.RollStale, float64(stale))
	}
	return err
}
