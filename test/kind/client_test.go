//go:build kind

package kind

import (
	"bufio"
	"errors"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"
)

// client is a place from which the traffic program sends requests.
type client struct {
	name, ip string
	exec     []string // runs a command there, with standard input
}

func podClient(t *testing.T, app string, n *node) client {
	t.Helper()
	pod := podOn(t, n, "default", "app="+app)
	return client{
		name: app + " on " + n.name,
		ip:   kubectl(t, "get", "pod", pod, "-o", "jsonpath={.status.podIP}"),
		exec: []string{"kubectl", "exec", "-i", pod, "--"},
	}
}

func (c client) command(args ...string) []string {
	return slices.Concat(c.exec, []string{"/traffic", "send"}, args)
}

// send runs "traffic send" to its end, and adds up the requests to all targets.
func (c client) send(t *testing.T, args ...string) *tally {
	t.Helper()
	result := newTally(c, strings.Join(args, " "))
	for line := range strings.Lines(run(t, c.command(args...)...)) {
		_, outcome, _ := strings.Cut(strings.TrimSpace(line), " ")
		result.add(outcome)
	}
	return result
}

// await waits until the targets answer, which shows that a change has arrived.
func (c client) await(t *testing.T, targets ...string) {
	t.Helper()
	eventually(t, func() error { return c.send(t, append([]string{"-timeout=1s"}, targets...)...).noLoss() })
}

// tally says what became of some requests.
type tally struct {
	what             string
	sent             int
	servers, sources map[string]int
	losses           []string
	lastLoss         time.Time // when it was read
}

func newTally(c client, requests string) *tally {
	return &tally{what: c.name + ", " + requests, servers: map[string]int{}, sources: map[string]int{}}
}

func (r *tally) add(outcome string) {
	r.sent++
	if fields := strings.Fields(outcome); len(fields) == 3 && fields[0] == "ok" {
		r.servers[fields[1]]++
		r.sources[fields[2]]++
	} else {
		r.losses, r.lastLoss = append(r.losses, outcome), time.Now()
	}
}

func (r *tally) noLoss() error {
	if r.sent == 0 || len(r.losses) > 0 {
		return fmt.Errorf("%s: lost %d of %d: %q", r.what, len(r.losses), r.sent, r.losses[:min(len(r.losses), 5)])
	}
	return nil
}

// servedBy wants no loss, and answers from each of these pods and no other.
func (r *tally) servedBy(pods ...string) error {
	return errors.Join(r.noLoss(), r.sameKeys("answered by", r.servers, pods))
}

// seenFrom wants no loss, and the servers to have seen this source address.
func (r *tally) seenFrom(ip string) error {
	return errors.Join(r.noLoss(), r.sameKeys("seen from", r.sources, []string{ip}))
}

func (r *tally) sameKeys(what string, got map[string]int, want []string) error {
	if !slices.Equal(slices.Sorted(maps.Keys(got)), slices.Sorted(slices.Values(want))) {
		return fmt.Errorf("%s: %s %v, want %v", r.what, what, got, want)
	}
	return nil
}

// allFailed wants every request to have failed for this reason.
func (r *tally) allFailed(reason string) error {
	other := slices.ContainsFunc(r.losses, func(loss string) bool { return !strings.Contains(loss, reason) })
	if r.sent == 0 || len(r.servers) > 0 || other {
		return fmt.Errorf("%s: want only %q, got answers %v and losses %q", r.what, reason, r.servers, r.losses)
	}
	return nil
}

// flow is the continuous traffic of one client.
type flow struct {
	from    client
	targets []string // after any flags
}

// underTraffic runs change while every flow sends, fails the test on any lost
// request, and returns the tallies by target.
func underTraffic(t *testing.T, flows []flow, change func()) map[string][]*tally {
	t.Helper()
	byTarget := map[string][]*tally{}
	total := 0
	var starts []<-chan struct{}
	for _, f := range flows {
		started, stop := f.launch(t)
		starts = append(starts, started)
		// Deferred, so that the senders stop even if change fails the test.
		defer func() {
			for target, result := range stop() {
				if err := result.noLoss(); err != nil {
					t.Error(err)
				}
				byTarget[target] = append(byTarget[target], result)
				total += result.sent
			}
		}()
	}
	t.Cleanup(func() { t.Logf("%d requests sent meanwhile", total) })
	for _, started := range starts {
		<-started
	}
	change()
	return byTarget
}

// start returns once each target has had its first request.
func (f flow) start(t *testing.T) (stop func() map[string]*tally) {
	t.Helper()
	started, stop := f.launch(t)
	<-started
	return stop
}

// launch is start without the wait.
func (f flow) launch(t *testing.T) (_ <-chan struct{}, stop func() map[string]*tally) {
	t.Helper()
	command := f.from.command(append([]string{"-until-eof", "-count=12000", "-interval=50ms"}, f.targets...)...)
	cmd := exec.Command(command[0], command[1:]...)
	cmd.Stderr = os.Stderr
	stdin, err := cmd.StdinPipe()
	must(t, err)
	stdout, err := cmd.StdoutPipe()
	must(t, err)
	must(t, cmd.Start())

	results, targets := map[string]*tally{}, strings.Count(strings.Join(f.targets, " "), "://")
	started, ended := make(chan struct{}), make(chan struct{})
	signalStart := sync.OnceFunc(func() { close(started) })
	go func() {
		defer signalStart()
		defer close(ended)
		for lines := bufio.NewScanner(stdout); lines.Scan(); {
			target, outcome, _ := strings.Cut(lines.Text(), " ")
			if results[target] == nil {
				results[target] = newTally(f.from, target)
			}
			results[target].add(outcome)
			if len(results) == targets {
				signalStart()
			}
		}
	}()

	return started, func() map[string]*tally {
		select {
		case <-ended:
			t.Errorf("%s stopped sending early", f.from.name)
		default:
		}
		_ = stdin.Close()
		<-ended
		if err := cmd.Wait(); err != nil {
			t.Errorf("%s: %v", f.from.name, err)
		}
		return results
	}
}
