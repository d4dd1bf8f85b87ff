package bench

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/sluice/sluice/test/lab"
	"github.com/sluice/sluice/test/scale/dataset"
	"github.com/sluice/sluice/test/scale/results"
)

// measureRepairs has another program write over the proxy's rules, and beside them.
func (s *session) measureRepairs(ctx context.Context) error {
	if err := s.startAlone(ctx, nil); err != nil {
		return err
	}
	for range s.Starts {
		if err := s.timeRepair(ctx, results.RepairFlush, s.flush, s.sweep); err != nil {
			return err
		}
		if s.proxy.Mode != modeNFTables { // On iptables, one rule waits for the next full comparison.
			continue
		}
		service := s.data.Services[rand.IntN(len(s.data.Services))]
		damage := func() error { return s.deleteElement(service) }
		if err := s.timeRepair(ctx, results.RepairElement, damage, s.firstAnswer(service, dropTimeout)); err != nil {
			return err
		}
	}
	if s.proxy.Mode != modeNFTables {
		return s.measureNeighbour(ctx)
	}
	// A busy neighbour comes last, since it slows the repairs after it.
	if err := s.measureRepairsInChurn(ctx); err != nil {
		return err
	}
	if err := s.measureNeighbour(ctx); err != nil {
		return err
	}
	return s.measureRepairsBesideNeighbour(ctx)
}

// measureNeighbour adds and deletes a rule in the filter table, as a network plugin would.
func (s *session) measureNeighbour(ctx context.Context) error {
	const chain, pause = "NEIGHBOUR", 50 * time.Millisecond
	backend := lab.NFT
	if s.proxy.Mode == modeLegacy {
		backend = lab.Legacy
	}
	if _, err := s.node.IPTables(backend, lab.IPv4, "-N", chain); err != nil {
		return err
	}
	if err := s.awaitQuiet(ctx); err != nil {
		return err
	}
	measured := s.meter()
	for end := time.Now().Add(s.Churn); time.Now().Before(end); {
		for _, verb := range []string{"-A", "-D"} {
			_, err := s.node.IPTables(backend, lab.IPv4, verb, chain, "-j", "RETURN")
			if err := errors.Join(err, sleep(ctx, pause)); err != nil {
				return err
			}
		}
	}
	c, err := measured()
	if err == nil {
		s.add(results.NeighbourCPU, c.cores(c.cpu))
	}
	return err
}

// timeRepair counts from the end of the damage. It is an error if the proxy saw none.
func (s *session) timeRepair(ctx context.Context, metric results.Metric, damage func() error, repaired watch) error {
	before, err := s.repairs()
	if err != nil {
		return err
	}
	if err := damage(); err != nil {
		return err
	}
	took, err := repaired(ctx, stopwatch{start: time.Now()})
	if err := s.addTime(metric, took, err); err != nil {
		return err
	}
	if err := s.awaitQuiet(ctx); err != nil {
		return err
	}
	after, err := s.repairs()
	if err == nil && after == before {
		return errors.New("the proxy counted no repair")
	}
	return err
}

func (s *session) repairs() (float64, error) {
	metrics, err := s.process.Metrics()
	if err != nil {
		return 0, err
	}
	return metrics.Sum("sluice_repairs_total"), nil
}

// flush removes all rules that lead to an endpoint.
func (s *session) flush() (err error) {
	if s.proxy.Mode == modeNFTables {
		_, err = s.node.Run("nft", "flush ruleset")
	} else {
		_, err = s.node.IPTables(lab.Backend(s.proxy.Mode), lab.IPv4, "-t", "nat", "-F")
	}
	return err
}

func (s *session) deleteElement(service *dataset.Service) error {
	_, err := s.node.Run("nft", fmt.Sprintf("delete element %s service-ips { %s . tcp . %d }", lab.ProxyTable(lab.IPv4),
		service.IP, dataset.Port))
	return err
}
