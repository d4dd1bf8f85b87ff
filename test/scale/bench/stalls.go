package bench

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/sluice/sluice/test/lab"
	"github.com/sluice/sluice/test/scale/dataset"
	"github.com/sluice/sluice/test/scale/results"
)

// The sizes of the disturbances, before Options.StallSize.
const (
	rejectedServices  = 50
	explainedPorts    = 1000
	idleClients       = 1500
	descriptorLimit   = 1024
	affinityEndpoints = 5000
)

// rejectedEndpoint is outside every node's range, so that no other Service has it.
var rejectedEndpoint = netip.MustParseAddr("10.191.255.1")

func (o Options) scaled(size int) int { return max(2, int(float64(size)*o.StallSize)) }

// startAlone starts the proxy on a fresh node, with the profile as it was at first.
func (s *session) startAlone(ctx context.Context, adjust func(*lab.ProxyOptions)) error {
	s.leaveNode()
	if err := s.api.undoChanges(ctx); err != nil {
		return err
	}
	s.adjust = adjust
	defer func() { s.adjust = nil }()
	return s.coldStart(ctx, s.proxy, startMetrics{})
}

// measureStalls times changes of small Services while something else goes on.
func (s *session) measureStalls(ctx context.Context) error {
	wrappers, err := os.MkdirTemp("", "sluice-stalls")
	if err != nil {
		return err
	}
	defer os.RemoveAll(wrappers)
	if err := errors.Join(writeRejecter(wrappers, lab.NFT), writeRejecter(wrappers, lab.Legacy)); err != nil {
		return err
	}
	err = s.startAlone(ctx, func(o *lab.ProxyOptions) {
		o.PathFirst, o.Launcher = wrappers, []string{"prlimit", fmt.Sprint("--nofile=", descriptorLimit)}
	})
	if err != nil {
		return err
	}
	stalls := []func(context.Context) error{
		func(ctx context.Context) error { return s.worstLag(ctx, results.StallRest, nil) },
		s.stallByExplain, s.stallByHits, s.stallByIdleClients,
	}
	if s.proxy.Mode != modeNFTables { // That runs no program to put a fault into.
		stalls = append(stalls, func(ctx context.Context) error {
			return s.stallByRejections(ctx, filepath.Join(wrappers, "on"))
		})
	}
	for _, stall := range stalls {
		if err := s.awaitQuiet(ctx); err != nil {
			return err
		}
		if err := stall(ctx); err != nil {
			return err
		}
		s.publish()
	}
	return nil
}

// worstLag times Options.Samples changes, one after the other and Options.Quiet
// apart, and keeps the slowest. Meanwhile it calls disturb, if not nil, again
// and again, at least once.
func (s *session) worstLag(ctx context.Context, metric results.Metric, disturb func(context.Context) error) error {
	group, ctx := errgroup.WithContext(ctx)
	sampling, stop := context.WithCancel(ctx)
	defer stop()
	group.Go(func() error {
		for again := disturb != nil; again; again = sampling.Err() == nil {
			if err := disturb(ctx); err != nil {
				return err
			}
		}
		return nil
	})
	group.Go(func() error {
		defer stop()
		var worst time.Duration
		for range s.Samples {
			took, err := s.lagOf(ctx, s.replacement(), time.Now())
			worst = max(worst, took)
			if err != nil {
				return s.addTime(metric, worst, err)
			}
			if err := sleep(ctx, s.Quiet); err != nil {
				return err
			}
		}
		return s.addTime(metric, worst, nil)
	})
	return group.Wait()
}

// lagOf makes a change, and returns when it showed, counted from start.
func (s *session) lagOf(ctx context.Context, c change, start time.Time) (time.Duration, error) {
	if err := c.write(ctx); err != nil {
		return 0, err
	}
	return c.watch(ctx, stopwatch{start: start})
}

// createAndAwait returns once a new Service answers and the proxy rests.
func (s *session) createAndAwait(ctx context.Context, service *dataset.Service) error {
	create := func(ctx context.Context) error { return s.api.create(ctx, service) }
	if _, err := s.lagOf(ctx, change{create, s.firstAnswer(service, dropTimeout)}, time.Now()); err != nil {
		return err
	}
	return s.awaitQuiet(ctx)
}

func (s *session) stallByExplain(ctx context.Context) error {
	wide := s.data.NewService(2)
	wide.MorePorts = s.scaled(explainedPorts) - 1
	if err := s.createAndAwait(ctx, wide); err != nil {
		return err
	}
	return s.worstLag(ctx, results.StallExplain, func(ctx context.Context) error {
		start := time.Now()
		if _, err := s.node.Run(s.proxy.Binary, "explain", wide.Namespace+"/"+wide.Name); err != nil {
			return err
		}
		took := time.Since(start)
		s.add(results.ExplainWide, took.Seconds())
		return sleep(ctx, took) // The command itself must not use up the machine.
	})
}

// stallByHits exempts a NodePort from conntrack, and so from NAT: its packets
// then reach the held socket although no rule is missing.
func (s *session) stallByHits(ctx context.Context) error {
	const nodePort, pause = 30080, 10 * time.Millisecond
	service := s.data.NewService(2)
	service.NodePort = nodePort
	if err := s.createAndAwait(ctx, service); err != nil {
		return err
	}
	_, err := s.node.IPTables(lab.NFT, lab.IPv4, "-t", "raw", "-A", "PREROUTING", "-p", "tcp", "--dport",
		fmt.Sprint(nodePort), "-j", "NOTRACK")
	if err != nil {
		return err
	}
	err = s.worstLag(ctx, results.StallHits, func(ctx context.Context) error {
		s.node.client.Ask(lab.Request{To: s.node.IPs.Port(lab.IPv4, nodePort)})
		return sleep(ctx, pause)
	})
	if err != nil {
		return err
	}
	return lab.Eventually(ctx, s.GiveUp, func() error {
		metrics, err := s.process.Metrics()
		if err == nil && metrics.Sum("sluice_nodeport_hits_total") == 0 {
			err = errors.New("no packet reached the held port")
		}
		return err
	})
}

func (s *session) stallByIdleClients(ctx context.Context) error {
	health, err := url.Parse(lab.HealthURL)
	if err != nil {
		return err
	}
	var clients []net.Conn
	defer func() {
		for _, conn := range clients {
			_ = conn.Close()
		}
	}()
	err = s.node.Do(func() error {
		for range s.scaled(idleClients) {
			conn, err := (&net.Dialer{Timeout: s.GiveUp}).DialContext(ctx, "tcp", health.Host)
			if err != nil {
				return err
			}
			clients = append(clients, conn)
			// The server may have dropped it.
			_, _ = fmt.Fprintf(conn, "GET /livez HTTP/1.1\r\nHost: %s\r\n\r\n", health.Host)
		}
		return nil
	})
	if err != nil {
		return err
	}
	return s.worstLag(ctx, results.StallIdleClients, s.checkLive)
}

func (s *session) checkLive(ctx context.Context) error {
	return errors.Join(s.node.ExpectStatus(lab.HealthURL+"/livez", http.StatusOK), sleep(ctx, s.Quiet))
}

// writeRejecter puts a wrapper for iptables-restore into dir. While the file
// "on" is there, rules that lead to rejectedEndpoint name a counter that does
// not exist, so that the kernel itself refuses them.
func writeRejecter(dir string, backend lab.Backend) error {
	tool := backend.Tool(lab.IPv4, "-restore")
	path, err := exec.LookPath(tool)
	if err != nil {
		return err
	}
	return lab.WriteScript(filepath.Join(dir, tool), fmt.Sprintf(`#!/bin/sh
[ -e '%[1]s/on' ] || exec '%[2]s' "$@"
sed '/^-A .* %[3]s:/s/-j DNAT/-m nfacct --nfacct-name missing &/' | '%[2]s' "$@"
`, dir, path, strings.ReplaceAll(rejectedEndpoint.String(), ".", `\.`)))
}

func (s *session) stallByRejections(ctx context.Context, faultFile string) error {
	if err := os.WriteFile(faultFile, nil, 0o600); err != nil {
		return err
	}
	services := make([]*dataset.Service, s.scaled(rejectedServices))
	for i := range services {
		services[i] = s.data.NewService(0)
		if err := s.api.create(ctx, services[i]); err != nil {
			return err
		}
	}
	if err := s.awaitQuiet(ctx); err != nil {
		return err
	}
	for _, service := range services {
		if err := s.api.setEndpoints(ctx, service.Slices[0], []netip.Addr{rejectedEndpoint}); err != nil {
			return err
		}
	}
	if err := s.worstLag(ctx, results.StallRejected, s.checkLive); err != nil {
		return err
	}
	if r, err := s.probeOnce(s.node.client, services[0]); err != nil || r.Endpoint.IsValid() {
		return errors.Join(err, errors.New("the kernel did not reject the rules"))
	}
	if err := os.Remove(faultFile); err != nil {
		return err
	}
	var took time.Duration
	sw := stopwatch{start: time.Now()}
	for _, service := range services {
		var err error
		took, err = s.firstAnswer(service, answerTimeout)(ctx, sw)
		if err != nil {
			return s.addTime(results.RejectedReturn, took, err)
		}
	}
	return s.addTime(results.RejectedReturn, took, nil)
}
