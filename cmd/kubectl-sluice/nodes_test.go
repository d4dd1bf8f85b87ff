package main

import (
	"encoding/json"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/sluice/sluice/internal/ask/result"
	"github.com/sluice/sluice/internal/ask/text"
	"github.com/sluice/sluice/pkg/report"
)

// It is not parallel, since a node is behind on any test's Services.
func TestNodesPutsTroubleFirst(t *testing.T) {
	w := newWorld(t)
	before := w.now()
	w.service(nil, "a")
	now := w.now()
	w.addNode("a-good", newProxy(now))
	w.addNode("b-kube", upstream)
	w.must(w.run("nodes -l world=@ --node-timeout=1m").
		is(0, "2 nodes, 1 on kube-proxy v1.34.3, 1 on sluice v1.2.3: all healthy"))

	w.addNode("deaf", newProxy(before))
	w.addNode("slow", newProxy(report.Versions{Services: now.Services, EndpointSlices: before.EndpointSlices}).
		with(func(s *report.Status) {
			s.Time, s.Healthy, s.Version = time.Now(), false, "v1\x1b[2J"
			s.Families[1].PendingSince, s.Families[1].Backoff = s.Time.Add(-90*time.Second), &report.Backoff{}
		}))
	w.addNode("sick", routes(http.StatusServiceUnavailable, "/healthz"))
	w.addNode("stranger", routes(http.StatusOK, "/"))
	w.addNode("silent", silent)
	w.addNode("crashed", silent, func(p *corev1.Pod) {
		p.Status.ContainerStatuses[0].State = corev1.ContainerState{
			Waiting: &corev1.ContainerStateWaiting{Reason: "CrashLoopBackOff"},
		}
	})
	w.addNode("tenant", newProxy(now), func(p *corev1.Pod) { p.Spec.HostNetwork = false })
	w.addNode("surge", silent, func(p *corev1.Pod) { p.Status.ContainerStatuses[0].Ready = false })
	w.must(w.createPod("surge-ready", "surge", newProxy(now)))

	w.untilTimeUp("nodes -l world=@ --node-timeout=%s", `NODE PROXY VERSION DATAPLANE HEALTH BEHIND NOTES
@-silent - v1.34.3 - unreachable - no answer in `, `
@-stranger - v1.34.3 - unreachable - port `, ` answers with HTTP 200, and not as a proxy does
@-crashed - v1.34.3 - no proxy - pod @/crashed is not running (CrashLoopBackOff)
@-tenant - - - no proxy - it has no proxy pod
@-slow sluice v1\x1b[2J - unhealthy 1 object, 90s writes failing; a change has waited 90s
@-sick kube-proxy v1.34.3 - unhealthy -
@-deaf sluice v1.2.3 - warning 2 objects has not heard of the latest changes
@-surge sluice v1.2.3 - warning 0 objects also has pod @/surge
@-a-good sluice v1.2.3 - healthy 0 objects
@-b-kube kube-proxy v1.34.3 - healthy -
`, "8 in trouble")

	var fleet result.Fleet
	w.must(json.Unmarshal([]byte(w.run("nodes -l world=@ --node-timeout=100ms -o json").text), &fleet))
	if len(fleet.Nodes) != 10 {
		t.Errorf("the JSON has %d nodes, want 10", len(fleet.Nodes))
	}
}

func TestMistakesAreNamed(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	empty := filepath.Join(t.TempDir(), "empty")
	w.must(os.WriteFile(empty, nil, 0o600))
	for line, want := range map[string]string{
		"nods":                               `unknown command "nods"`,
		"nodes --kubeconfig=" + empty:        "no cluster is configured",
		"nodes --context=other":              `context "other" does not exist`,
		"nodes --parallel=0":                 "--parallel is 0",
		"nodes -l ==":                        "--selector",
		"nodes -l world=none":                `no node matches "world=none"`,
		"nodes --proxy-selector=":            "--proxy-selector is empty",
		"nodes -o yaml":                      "must be text or json",
		"wait":                               "name one Service",
		"wait deploy/web":                    `"deploy/web" is no Service`,
		"wait svc/web --for=ready":           "--for must be present or delete",
		"wait svc/web --timeout=0":           "--timeout is 0s",
		"status":                             "say which node to ask",
		"status --node":                      "flag needs an argument",
		"status --node=none":                 `there is no node "none"`,
		"status --from=10.0.0.1 --node=a":    "write pod/NAME",
		"explain x --from=pod/none":          `there is no pod "none" in namespace @`,
		"explain x --from=pod/a --node=none": "leave out --node",
	} {
		if err := w.run(line).is(2, want); err != nil {
			t.Errorf("%s: %v", line, err)
		}
	}
}

func TestNodesAndStatusAgreeOnWarnings(t *testing.T) {
	w := newWorld(t)
	for name, change := range map[string]func(*report.Status){
		"none":     func(*report.Status) {},
		"busy":     func(s *report.Status) { s.Ports.Busy = make([]report.BusyPort, 1) },
		"ejected":  func(s *report.Status) { s.Ejected = make([]report.Ejection, 1) },
		"conflict": func(s *report.Status) { s.Conflicts = make([]report.Conflict, 1) },
		"degraded": func(s *report.Status) { s.Degraded = make([]report.Degradation, 1) },
		"leftover": func(s *report.Status) { s.Leftovers = make([]report.Leftover, 1) },
		"lock":     func(s *report.Status) { s.Lock = &report.Lock{} },
		"repair":   func(s *report.Status) { s.Families[0].Repairing = true },
	} {
		node := newProxy(w.now()).with(change)
		w.addNode(name, node)
		var status strings.Builder
		text.NewPrinter(&status).Status(node.status, false)
		if strings.Contains(status.String(), "with warnings") != (name != "none") {
			t.Errorf("%s: %s", name, &status)
		}
	}
	w.must(w.run("nodes -l world=@ --node-timeout=1m").is(1, "@-none sluice v1.2.3 - healthy", "7 in trouble"))
}

func TestNodesAddsUpWhosePodsCannotBeReached(t *testing.T) {
	w := newWorld(t)
	ejects := func(cause report.EjectionCause) func(*report.Status) {
		return func(s *report.Status) {
			e := report.Ejection{Place: report.Place{Node: w.name + "-dead"}, Cause: cause}
			s.Ejected = []report.Ejection{e, e}
		}
	}
	w.addNode("dead", newProxy(w.now()))
	w.addNode("a", newProxy(w.now()).with(ejects(report.DeadAddress)))
	w.addNode("b", newProxy(w.now()).with(ejects(report.DeadAddress)))
	w.addNode("c", newProxy(w.now()).with(ejects(report.RefusingPort)))
	w.must(w.run("nodes -l world=@ --node-timeout=1m").is(1, "2 nodes cannot reach the pods of @-dead"))
}
