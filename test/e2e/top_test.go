package e2e

import (
	"errors"
	"fmt"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"

	"github.com/sluice/sluice/internal/ask/result"
	"github.com/sluice/sluice/test/lab"
)

// awaitTaps waits until so many packet sockets listen on node a.
func (w *world) awaitTaps(n int) {
	w.Helper()
	w.eventually(func() error {
		sockets, err := w.a.ReadProc("thread-self/net/packet")
		if got := strings.Count(sockets, " 0003 "); got != n {
			err = errors.Join(err, fmt.Errorf("%d packet sockets listen, want %d", got, n))
		}
		return err
	})
}

// startTop begins a sample, and returns the function that ends it.
func (w *world) startTop(args ...string) (finish func() result.Top) {
	w.Helper()
	process, err := w.a.Start(w.a.Command(w.binary, append([]string{"top", "--interval=1h", "-o", "json"}, args...)...),
		w.a.Dir)
	w.must(err)
	w.Cleanup(process.Kill)
	return func() result.Top {
		w.Helper()
		process.Signal(syscall.SIGINT)
		if status, err := process.Wait(patience); status != 0 || err != nil {
			w.Fatalf("top ends with %d, %v:\n%s", status, err, process.Log())
		}
		return decode[result.Top](w, process.Log())
	}
}

// connectTimes makes requests, and wants one outcome of them all.
func (w *world) connectTimes(from *lab.Namespace, to target, count int, outcome lab.Outcome) {
	w.Helper()
	w.must(tally(burst(from, to, count)).Only(outcome))
}

func TestTopCountsConnections(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		web := w.service("web", ready(w.a1), asNodePort)
		empty := w.service("empty", nil, asNodePort)
		closed := w.service("closed", ready(w.a2))
		silent := w.service("silent", ready(w.b1))
		w.servers[w.a2].Close()
		w.silence(w.b1)
		w.must(w.a2.Sysctl("net/ipv4/icmp_ratemask=0", "net/ipv6/icmp/ratemask=\n"))
		w.start()
		w.must(w.a.Sysctl("net/netfilter/nf_conntrack_udp_timeout=600")) // Unanswered flows last to the end.
		w.awaitTaps(0)                                                   // Nothing listens while nobody asks.
		w.openFlows(w.client, clusterIP(web).over(lab.TCP))

		all, one := w.startTop("--sort=refused"), w.startTop("-n", w.namespace, "closed")
		w.awaitTaps(2)
		for _, request := range clusterIP(silent).over(lab.TCP).requests() {
			request.Timeout = 10 * time.Millisecond
			w.client.Ask(request)
		}
		w.connectTimes(w.client, clusterIP(web).over(lab.TCP), 40, lab.Served)
		w.connectTimes(w.outside, nodePort(w.a, web).over(lab.TCP), 20, lab.Served)
		for _, from := range []*lab.Namespace{w.client, w.a.Namespace} {
			w.connectTimes(from, clusterIP(empty).over(lab.TCP), 80, lab.Refused)
			w.connectTimes(from, clusterIP(closed).over(lab.TCP), 10, lab.Refused)
		}
		w.connectTimes(w.outside, nodePort(w.a, empty), 40, lab.Refused)
		w.connectTimes(w.client, clusterIP(closed).over(lab.UDP), 4, lab.Refused)
		// These rewrite the chains in which the refusals were counted.
		w.service("also-empty", nil, asNodePort)
		w.settle()

		name := func(service string) string { return w.namespace + "/" + service }
		w.eventually(func() error { // Once this sample has them, the older ones do.
			sample := decode[result.Top](w, w.runSluice(0, "top", name("silent"), "--interval=500ms", "-o", "json"))
			if sample.Services[0].Unanswered != 2 {
				return fmt.Errorf("got %+v, want 2 unanswered", sample)
			}
			return nil
		})
		sample := all()
		ignored := cmp.Options{
			cmpopts.IgnoreFields(result.Traffic{}, "NewPerSecond"), cmpopts.EquateComparable(result.Traffic{}.Endpoint),
			cmpopts.IgnoreSliceElements(func(t result.Traffic) bool { return t.Service == name("sentinel") }),
		}
		if diff := cmp.Diff([]result.Traffic{
			{Service: name("empty"), Refused: 200},
			{Service: name("closed"), New: 24, Refused: 24, Unanswered: 4},
			{Service: name("web"), New: 60, Open: 2},
			{Service: name("silent"), New: 2, Unanswered: 2},
		}, sample.Services, ignored); diff != "" || len(sample.Notes) > 0 {
			w.Errorf("Services (-want +got):\n%s%q", diff, sample.Notes)
		}
		if closed := sample.Services[1]; closed.NewPerSecond != float64(closed.New)/sample.Seconds {
			w.Errorf("%+v has the wrong rate for %v s", closed, sample.Seconds)
		}
		var want []result.Traffic
		for _, family := range lab.Families {
			want = append(want, result.Traffic{
				Service: name("closed"), Endpoint: w.a2.IPs.Port(family, lab.TargetPort), New: 12, Refused: 12,
				Unanswered: 2,
			})
		}
		if diff := cmp.Diff(want, one().Endpoints, ignored); diff != "" {
			w.Errorf("endpoints (-want +got):\n%s", diff)
		}
		w.awaitTaps(0)
		w.expectPhrases(w.runSluice(0, "top", name("web"), "--interval=1ms"), "UNANSWERED",
			w.a1.IPs.Port(lab.IPv4, lab.TargetPort).String())
		w.runSluice(4, "top", name("wbe"))
		w.runSluice(0, "top", "web", "--interval=1ms", "--default-namespace="+w.namespace)
		w.runSluice(4, "top", "web", "--interval=1ms", "--default-namespace=other")
		w.runSluice(4, "top", "web", "--interval=1ms", "--default-namespace="+w.namespace, "-n", "other")
	})
}

func TestMetricsOfServicesAreBounded(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		first, second := w.service("web-1", ready(w.a1)), w.service("web-2", nil)
		unlisted := w.service("unlisted", ready(w.a1))
		w.start("--service-metrics="+w.namespace+"/web-*", "--service-metrics-limit=1")
		await := func(metric, service string, want float64) {
			w.Helper()
			w.eventually(func() error {
				if got := w.metrics().Sum("sluice_service_"+metric, "service="+service); got != want {
					return fmt.Errorf("%s of %s is %v, want %v", metric, service, got, want)
				}
				return nil
			})
		}
		w.openFlows(w.client, clusterIP(first).over(lab.TCP))
		await("open_flows", w.namespace+"/web-1", 2)
		before := w.metrics().Sum("sluice_service_connections_total")

		w.connectTimes(w.client, clusterIP(unlisted), 8, lab.Served)
		w.connectTimes(w.client, clusterIP(first), 12, lab.Served)
		w.connectTimes(w.client, clusterIP(second).over(lab.TCP), 6, lab.Refused)
		await("refusals_total", "other", 6)
		metrics := w.metrics()
		got := metrics.Sum("sluice_service_connections_total") - before
		if got < 12 || got > 14 || metrics.Sum("sluice_service_connections_total", "service=other") != 0 {
			w.Errorf("%v connections were added, want web-1's 12, and perhaps its 2 open ones", got)
		}

		w.remove(first)
		await("connections_total", w.namespace+"/web-1", 0)
		w.connectTimes(w.client, clusterIP(second).over(lab.TCP), 4, lab.Refused)
		await("refusals_total", w.namespace+"/web-2", 4)
	})
}
