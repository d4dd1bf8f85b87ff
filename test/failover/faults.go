package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"github.com/sluice/sluice/test/lab"
)

const (
	rate          = 40 // connects a second
	before, after = 2 * time.Second, 8 * time.Second
	timeout       = 4 * time.Second
	// slow is far more than a connect takes, and less than any client's or proxy's wait for an answer.
	slow = 500 * time.Millisecond
)

type fault struct {
	name, rule string
	dns        bool
}

var faults = []fault{
	{name: "Its node is silent", rule: lab.Silence},
	{name: "Its process refuses", rule: lab.Refusal},
	{name: "Its address is unreachable", rule: lab.Unreachability},
	{name: "One of two DNS pods is silent", rule: lab.Silence, dns: true},
}

// An attempt is one connect or query.
type attempt struct {
	began          time.Duration // after the fault
	failed, slowed bool
}

// faults makes one endpoint fail, while the API goes on calling it ready.
func (b *bench) faults(ctx context.Context) error {
	proxies := append([]proxy{{name: "kube-proxy", binary: b.upstream, backend: lab.Legacy}, {name: "HAProxy"}},
		sluices()...)
	header := []string{fmt.Sprintf("Of %d: failed, slowed, and when the last of those began", rate*after/time.Second)}
	for _, p := range proxies {
		header = append(header, p.name)
	}
	printHeader(header...)
	var lines []line
	var missed []error
	for _, f := range faults {
		row := []string{f.name}
		for _, p := range proxies {
			if f.dns && p.binary == "" {
				row = append(row, "No UDP")
				continue
			}
			attempts, err := b.inject(ctx, p, f)
			if err != nil {
				return fmt.Errorf("%s, %s: %w", f.name, p.name, err)
			}
			row = append(row, summarize(attempts))
			if p.binary == *sluice && slices.ContainsFunc(attempts, f.misses) {
				missed = append(missed, fmt.Errorf("%s misses its target: %s", p.name, f.name))
			}
			if f == faults[0] && (p.binary == b.upstream || p.backend == lab.NFT) {
				lines = append(lines, line{p.name, attempts})
			}
		}
		printRow(row...)
	}
	if *chart != "" {
		missed = append(missed, os.WriteFile(*chart, []byte(draw(lines)), 0o600))
	}
	return errors.Join(missed...)
}

// misses holds for a connect that fails, and for anything that fails or is slowed from 3 s after the fault on.
func (f fault) misses(a attempt) bool {
	return a.failed && !f.dns || (a.failed || a.slowed) && a.began >= 3*time.Second
}

func summarize(attempts []attempt) string {
	failed, slowed, last := 0, 0, time.Duration(0)
	for _, a := range attempts {
		if a.failed {
			failed++
		} else if a.slowed {
			slowed++
		}
		if a.failed || a.slowed {
			last = max(last, a.began)
		}
	}
	return fmt.Sprintf("%d, %d, %.1f s", failed, slowed, last.Seconds())
}

func (b *bench) inject(ctx context.Context, p proxy, f fault) ([]attempt, error) {
	s, err := b.newSite(ctx, p)
	defer s.close()
	if err != nil {
		return nil, err
	}
	request, err := s.serve(ctx, f)
	if err != nil {
		return nil, err
	}
	request.Patient, request.Timeout = true, timeout

	attempts, start := make([]attempt, rate*(before+after)/time.Second), time.Now()
	var clients sync.WaitGroup
	defer clients.Wait()
	for i := range attempts {
		due := time.Duration(i) * time.Second / rate
		time.Sleep(time.Until(start.Add(due)))
		if due == before {
			if err := s.pods[1].Filter(f.rule); err != nil {
				return nil, err
			}
			start = time.Now().Add(-before)
		}
		clients.Go(func() {
			began := time.Now()
			result := s.client.Ask(request)
			took := time.Since(began)
			attempts[i] = attempt{due - before, result.Outcome != lab.Served || took > timeout, took > slow}
		})
	}
	clients.Wait()
	if slices.ContainsFunc(attempts, func(a attempt) bool { return a.began < 0 && a.failed }) {
		return nil, fmt.Errorf("%s fails before the fault", request)
	}
	return attempts, ctx.Err()
}

// serve starts the proxy, and returns the way to the pods.
func (s *site) serve(ctx context.Context, f fault) (lab.Request, error) {
	if s.binary == "" {
		return s.startHAProxy(ctx)
	}
	pods, port, protocol := s.pods, lab.ServicePort, lab.TCP
	if f.dns {
		pods, port, protocol = pods[1:], 53, lab.UDP
	}
	request, err := s.expose(ctx, "web", port, lab.TargetPort, endpoints(pods...)...)
	if err != nil {
		return request, err
	}
	request.Protocol = protocol
	return request, s.startProxy(ctx)
}

// haproxyConfig has HAProxy do all that it can: it gives up on a server as soon as a client's
// SYN would be repeated, goes to another at once, and marks the first down after one error.
const haproxyConfig = `defaults
  mode tcp
  timeout connect 1s
  timeout client 30s
  timeout server 30s
  retries 3
  option redispatch 1
listen web
  bind %s
  balance random(1)
  default-server check inter 2s observe layer4 error-limit 1 on-error mark-down
`

func (s *site) startHAProxy(ctx context.Context) (lab.Request, error) {
	request := lab.Request{To: s.node.IPs.Port(lab.IPv4, lab.ServicePort)}
	config, path := fmt.Sprintf(haproxyConfig, request.To), filepath.Join(s.node.Dir, "haproxy.cfg")
	for _, pod := range s.pods {
		config += fmt.Sprintf("  server %s %s\n", pod.Name, pod.IPs.Port(lab.IPv4, lab.TargetPort))
	}
	if err := os.WriteFile(path, []byte(config), 0o600); err != nil {
		return request, err
	}
	process, err := s.node.Start(s.node.Command("haproxy", "-db", "-n", "1000", "-f", path), s.node.Dir)
	if err != nil {
		return request, err
	}
	s.OnClose(process.Kill)
	return request, lab.Eventually(ctx, patience, func() error { return s.client.Ask(request).Err })
}
