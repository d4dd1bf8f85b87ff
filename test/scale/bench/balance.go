package bench

import (
	"context"
	"errors"
	"math/rand/v2"
	"time"

	"github.com/sluice/sluice/test/scale/probe"
	"github.com/sluice/sluice/test/scale/results"
)

const (
	// balanceRate is the number of new connections a second. Each lasts until as many more have come.
	balanceRate    = 2000
	balanceTimeout = 5 * time.Second
)

func (s *session) balances() bool { return s.proxy.Scheduler == "lc" && s.profile.Endpoints > 0 }

// measureBalance is what least-connection costs, with a table full of connections to random Services.
func (s *session) measureBalance(ctx context.Context) (err error) {
	defer func() { err = errors.Join(err, s.node.flushConntrack()) }()
	err = s.node.client.Do(func() error {
		for range s.ConntrackEntries {
			conn, err := s.openAny()
			if err != nil {
				return err
			}
			if err := errors.Join(conn.Abandon(), ctx.Err()); err != nil {
				return err
			}
		}
		return nil
	})
	if err != nil {
		return err
	}
	before, err := s.reweighs()
	if err != nil {
		return err
	}
	measured := s.meter()
	if err := s.node.client.Do(func() error { return s.connectSteadily(ctx) }); err != nil {
		return err
	}
	c, errCost := measured()
	after, err := s.reweighs()
	s.add(results.BalanceCPU, c.cores(c.cpu))
	s.add(results.BalancePause, c.wall.Seconds()/max(1, after-before))
	return errors.Join(errCost, err)
}

// openAny tries twice, since a connection may draw the ports of an abandoned one.
func (s *session) openAny() (*probe.Conn, error) {
	open := func() (*probe.Conn, error) {
		return s.node.server.Open(s.data.Services[rand.IntN(len(s.data.Services))].IP, balanceTimeout)
	}
	if conn, err := open(); err == nil {
		return conn, nil
	}
	return open()
}

func (s *session) connectSteadily(ctx context.Context) (err error) {
	conns := make([]*probe.Conn, balanceRate)
	defer func() {
		for _, conn := range conns {
			if conn != nil {
				conn.Close()
			}
		}
	}()
	start, opened := time.Now(), 0
	for ; time.Since(start) < s.Churn && ctx.Err() == nil && err == nil; opened++ {
		time.Sleep(time.Until(start.Add(time.Duration(opened) * time.Second / balanceRate)))
		at := opened % len(conns)
		if conns[at] != nil {
			conns[at].Close()
		}
		conns[at], err = s.openAny()
	}
	s.logf("balance: %.0f new connections a second", float64(opened)/time.Since(start).Seconds())
	return errors.Join(err, ctx.Err())
}

func (s *session) reweighs() (float64, error) {
	metrics, err := s.process.Metrics()
	return metrics.Sum("sluice_writes_total", "kind=reweigh"), err
}
