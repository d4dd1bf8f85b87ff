package e2e

import (
	"encoding/json"
	"fmt"
	"maps"
	"net/netip"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/sluice/sluice/pkg/report"
	"github.com/sluice/sluice/test/lab"
)

// runSluice runs a command on node a, wants an exit status, and returns its standard output.
func (w *world) runSluice(status int, args ...string) string {
	w.Helper()
	binary, err := sluiceBinary()
	w.must(err)
	cmd := w.a.Command(binary, args...)
	out, err := w.a.Output(cmd)
	if got := cmd.ProcessState.ExitCode(); got != status {
		w.Fatalf("sluice %s exits with %d, want %d: %v\n%s", args, got, status, err, out)
	}
	return out
}

func decode[T any](w *world, text string) (value T) {
	w.Helper()
	if err := json.Unmarshal([]byte(text), &value); err != nil {
		w.Fatalf("%v in:\n%s", err, text)
	}
	return value
}

func (w *world) expectPhrases(out string, phrases ...string) {
	w.Helper()
	for _, phrase := range phrases {
		if !strings.Contains(out, phrase) {
			w.Errorf("%q is missing from:\n%s", phrase, out)
		}
	}
}

// silence makes a pod drop all that comes to it.
func (w *world) silence(pod *lab.Pod) {
	w.Helper()
	_, err := pod.Output(w.a.Command("nft",
		"add table inet silence; add chain inet silence in { type filter hook input priority 0; }; "+
			"add rule inet silence in meta l4proto { tcp, udp } drop"))
	w.must(err)
}

func TestExplainFindsTheFaultsThatRulesCannotShow(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		w.service("good", ready(w.a1, w.b1))
		web := w.service("web", ready(w.a1, w.a2, w.b2))
		dead := w.service("dead", ready(w.a2))
		w.servers[w.a2].Close()
		w.silence(w.b2)
		// The controller leaves a port out of the slice of pods that lack its name.
		named := w.bareService("named", func(s *corev1.Service) {
			s.Spec.Selector, s.Spec.Ports[0].TargetPort = map[string]string{"app": "named"}, intstr.FromString("htpp")
		})
		slice := sliceOf(named, lab.IPv4, w.a1.Endpoint)
		slice.Ports = slice.Ports[1:]
		w.putSlice(slice)
		w.start(fmt.Sprintf("--probe-services=%s/dead,%[1]s/typo", w.namespace), "--probe-interval=200ms")

		w.expectPhrases(w.runSluice(0, "explain", "-n", w.namespace, "good", "--probe", "--probe-timeout=1m"),
			"every endpoint answered", "UDP endpoints are not probed")
		w.runSluice(0, "explain", "-n", w.namespace, "svc/web:tcp")
		w.runSluice(4, "explain", "-n", "elsewhere", "web")
		probed := decode[report.Explanation](w,
			w.runSluice(1, "explain", w.namespace+"/web:tcp", "--probe", "-o", "json"))
		got, want := map[netip.AddrPort]report.ProbeResult{}, map[netip.AddrPort]report.ProbeResult{}
		for i, family := range lab.Families {
			for _, e := range probed.Frontends[i].Endpoints {
				got[e.Address] = e.Probe.Result
			}
			for pod, result := range map[*lab.Pod]report.ProbeResult{
				w.a1: report.Answered, w.a2: report.Refused, w.b2: report.Silent,
			} {
				want[pod.IPs.Port(family, lab.TargetPort)] = result
			}
		}
		if !maps.Equal(got, want) {
			w.Errorf("the probes of %s gave %v, want %v", web.Name, got, want)
		}

		w.expectPhrases(w.runSluice(1, "explain", w.namespace+"/named:tcp"), `no pod has a TCP port named "htpp"`)
		w.expectPhrases(w.runSluice(0, "doctor", "service-target-ports"), "warn",
			w.namespace+`/named: no pod has a TCP port named "htpp"`)

		w.awaitCommand(0, "endpoints that fail are used all the same", "explain",
			w.namespace+"/"+dead.Name+":tcp")
		w.awaitLog(`No Service to probe.*` + w.namespace + "/typo")
		w.awaitCommand(0, w.namespace+"/typo", "status")
		if log := w.proxies[w.a].Log(); strings.Count(log, "No Service to probe") != 1 {
			w.Errorf("want one warning of a Service to probe:\n%s", log)
		}
	})
}
