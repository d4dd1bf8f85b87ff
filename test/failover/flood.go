package main

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"
	discoveryv1 "k8s.io/api/discovery/v1"

	"github.com/sluice/sluice/test/lab"
	"github.com/sluice/sluice/test/scale/usage"
)

const (
	floodTime               = 20 * time.Second
	floodRate               = 4000 // connects a second, each of which repeats its SYN once
	floodServices, deadPods = 50, 110
	floodClients            = 8
	changes                 = 9
)

var sources = netip.MustParsePrefix("10.244.200.0/24")

// flood sends connects that fail. It measures what that costs Sluice, and whether it delays changes.
func (b *bench) flood(ctx context.Context) error {
	printHeader(fmt.Sprintf("%d connects a second for %v", floodRate, floodTime), "CPU, in cores", "Memory before",
		"and after", "A new Service before", "and meanwhile", "Probes a second", "Ejections")
	for _, p := range sluices()[1:] {
		for _, c := range []struct {
			name, rule string
			// With a living pod in each Service, the others are ejected. Without, no inquiry ever ends in a verdict.
			pods, living int
		}{
			{"a node of 110 pods is dead", lab.Silence, deadPods, 3},
			{"1,000 pods are silent", lab.Silence, 1000, 0},
			{"1,000 pods refuse", lab.Refusal, 1000, 0},
		} {
			s, err := b.newSite(ctx, p)
			var row []string
			if err == nil {
				row, err = s.flood(ctx, c.rule, c.pods, c.living)
			}
			if s.close(); err != nil {
				return fmt.Errorf("%s, %s: %w", p.name, c.name, err)
			}
			printRow(append([]string{p.name + ": " + c.name}, row...)...)
		}
	}
	return nil
}

func (s *site) flood(ctx context.Context, rule string, pods, living int) ([]string, error) {
	dead, alive := netip.MustParsePrefix("10.245.0.0/20"), netip.MustParsePrefix("10.246.0.0/20")
	if err := errors.Join(s.pods[1].Attract(dead), s.pods[2].Attract(alive), s.client.Attract(sources),
		s.pods[1].Filter(rule)); err != nil {
		return nil, err
	}
	members := make([][]discoveryv1.Endpoint, floodServices)
	add := func(pod *lab.Pod, addr netip.Addr, count int) {
		for i := range count {
			addr = addr.Next()
			e := pod.Endpoint(lab.IPv4)
			e.Addresses = []string{addr.String()}
			members[i%floodServices] = append(members[i%floodServices], e)
		}
	}
	add(s.pods[1], dead.Addr(), pods)
	add(s.pods[2], alive.Addr(), living*floodServices)
	var targets []netip.AddrPort
	for i, list := range members {
		request, err := s.expose(ctx, fmt.Sprint("web-", i), lab.ServicePort, lab.TargetPort, list...)
		if err != nil {
			return nil, err
		}
		targets = append(targets, request.To)
	}
	if err := s.startProxy(ctx); err != nil {
		return nil, err
	}
	calm, err := s.timeChanges(ctx, "calm", 200*time.Millisecond)
	first, firstErr := usage.Read(s.process.PID())
	if err := errors.Join(err, firstErr); err != nil {
		return nil, err
	}

	var group errgroup.Group
	start := time.Now()
	group.Go(func() error { return s.client.Do(func() error { return connectBlindly(ctx, targets) }) })
	busy, err := s.timeChanges(ctx, "busy", floodTime/(changes+1))
	err = errors.Join(err, group.Wait())
	took := time.Since(start).Seconds()
	last, lastErr := usage.Read(s.process.PID())
	metrics, metricsErr := s.process.Metrics()
	return []string{
		fmt.Sprintf("%.3f", (last.CPU-first.CPU).Seconds()/took),
		fmt.Sprint(first.OwnRSS>>20, " MB"), fmt.Sprint(last.OwnRSS>>20, " MB"),
		fmt.Sprintf("%.0f ms", calm*1e3), fmt.Sprintf("%.0f ms", busy*1e3),
		fmt.Sprintf("%.0f", metrics.Sum("sluice_failover_probes_total")/took),
		fmt.Sprint(metrics.Sum("sluice_ejections_total")),
	}, errors.Join(err, lastErr, metricsErr)
}

// timeChanges returns the median seconds until a new Service answers.
func (s *site) timeChanges(ctx context.Context, prefix string, pause time.Duration) (float64, error) {
	var seconds []float64
	for i := range changes {
		time.Sleep(pause)
		start := time.Now()
		request, err := s.expose(ctx, fmt.Sprint(prefix, i), lab.ServicePort, lab.TargetPort, endpoints(s.pods[0])...)
		request.Timeout = 2 * time.Millisecond
		for err == nil && s.client.Ask(request).Outcome != lab.Served {
			if time.Sleep(time.Millisecond); time.Since(start) > patience {
				err = fmt.Errorf("%s is never served", request)
			}
		}
		if err != nil {
			return 0, err
		}
		seconds = append(seconds, time.Since(start).Seconds())
	}
	return median(seconds), nil
}

// connectBlindly keeps each socket for as long as it takes to repeat its SYN.
func connectBlindly(ctx context.Context, targets []netip.AddrPort) error {
	const batch = floodRate / 100
	open := make([]int, floodRate*11/10)
	release := func(fd int) {
		if fd > 0 {
			_ = unix.Close(fd) // Nothing was sent.
		}
	}
	defer func() {
		for _, fd := range open {
			release(fd)
		}
	}()
	start := time.Now()
	for i := 0; i < floodRate*int(floodTime/time.Second) && ctx.Err() == nil; i++ {
		if i%batch == 0 {
			time.Sleep(time.Until(start.Add(time.Duration(i) * time.Second / floodRate)))
		}
		fd, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
		if err != nil {
			return err
		}
		release(open[i%len(open)])
		open[i%len(open)] = fd
		from := sources.Addr()
		for range i / len(targets) % floodClients {
			from = from.Next()
		}
		if err := errors.Join(unix.SetsockoptInt(fd, unix.SOL_IP, unix.IP_BIND_ADDRESS_NO_PORT, 1),
			unix.Bind(fd, lab.Sockaddr(netip.AddrPortFrom(from.Next(), 0)))); err != nil {
			return err
		}
		_ = unix.Connect(fd, lab.Sockaddr(targets[i%len(targets)])) // It is meant to fail.
	}
	return ctx.Err()
}
