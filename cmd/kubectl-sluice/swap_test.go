package main

import (
	"fmt"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"

	"github.com/google/go-cmp/cmp"
	appsv1 "k8s.io/api/apps/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/sluice/sluice/pkg/report"
	"github.com/sluice/sluice/test/lab"
)

// What nodes have run, in order.
const (
	untouched = "kube-proxy"
	swapped   = "kube-proxy, sluice on iptables"
	putBack   = swapped + ", kube-proxy"
	retried   = putBack + ", sluice on iptables"
)

const toSluice = "--image=sluice:v1 --yes "

func (w *fleetWorld) swapLine(flags string) string {
	return fmt.Sprint("swap --proxy-namespace=@ --node-timeout=1m --health-port=", w.port, " ", flags)
}

func (w *fleetWorld) swap(flags string, code int, phrases ...string) {
	w.Helper()
	got := w.run(w.swapLine(flags))
	w.Logf("swap %s\n%s", flags, got.text)
	w.must(got.is(code, phrases...))
}

// expect takes pairs of a node and its history.
func (w *fleetWorld) expect(pairs ...string) {
	w.Helper()
	for ; len(pairs) > 0; pairs = pairs[2:] {
		w.must(lab.Eventually(w.Context(), patience, func() error {
			if got := w.history(pairs[0]); got != pairs[1] {
				return fmt.Errorf("node %s has run %q, want %q", pairs[0], got, pairs[1])
			}
			return nil
		}))
	}
}

// expectRestored wants the DaemonSet as it was, and no visitor.
func (w *fleetWorld) expectRestored() {
	w.Helper()
	w.awaitRollout()
	now := w.daemonSet()
	if diff := cmp.Diff(w.before.Spec, now.Spec); diff != "" || now.Annotations["sluice/swap"] != "" {
		w.Errorf("the DaemonSet has the annotations %v, and (-before +now):\n%s", now.Annotations, diff)
	}
	visitors, err := api.Client.CoreV1().Pods(w.name).
		List(w.Context(), metav1.ListOptions{LabelSelector: "sluice/swap"})
	w.must(err)
	for _, pod := range visitors.Items {
		if pod.DeletionTimestamp == nil {
			w.Errorf("pod %s is left", pod.Name)
		}
	}
}

// startSwap runs the plugin as a process, until a node has a history. Nobody reads its output.
func (w *fleetWorld) startSwap(flags, node, history string) *exec.Cmd {
	self, err := os.Executable()
	w.must(err)
	line := strings.ReplaceAll(w.swapLine(flags+" --kubeconfig="+api.AdminKubeconfig), "@", w.name)
	plugin := exec.CommandContext(w.Context(), self, strings.Fields(line)...)
	plugin.Env = append(os.Environ(), pluginEnv+"=1")
	output, err := plugin.StdoutPipe()
	w.must(err)
	w.must(plugin.Start())
	w.expect(node, history)
	w.must(output.Close())
	return plugin
}

func TestSwap(t *testing.T) {
	startControllers(t)
	for name, test := range map[string]func(*testing.T){
		"canary, the rest, and undo": testCanaryAndBack, "findings": testFindings,
		"a failure puts the batch back": testFailures, "a first failure leaves no trace": testFirstFailure,
		"interrupted and killed": testInterruptions, "undo from another plane": testUndoFromAnotherPlane,
		"undo of a plain change of the image": testUndoWithoutARecord, "a node that is down": testNodeDown,
		"a manager writes back": testWrittenBack, "mistakes": testSwapMistakes,
		"a canary fails later": testRelapse, "undo of a Sluice that never started": testUndoOfADeadSluice,
		"an undo is interrupted and killed": testInterruptedUndo,
	} {
		t.Run(name, test)
	}
}

func testCanaryAndBack(t *testing.T) {
	w := newFleetWorld(t, "a", "b", "c", "d")
	w.swap(toSluice+"--nodes=@-b", 0, "`kubeadm upgrade` may write", "One that joins", "1 of 4 nodes.", "stays open")
	w.join("e")
	w.expect("a", untouched, "b", swapped, "e", untouched)

	w.swap(toSluice, 0, "Batches @-a\n@-c, @-d\n@-e\n", "Sluice runs on 5 of 5 nodes.")
	w.awaitRollout()
	w.expect("a", swapped, "b", swapped, "c", swapped, "d", swapped, "e", swapped)
	want := w.before.Spec.DeepCopy()
	want.Template.Spec.Containers[0].Image = "sluice:v1"
	if diff := cmp.Diff(*want, w.daemonSet().Spec); diff != "" {
		t.Errorf("(-want +got):\n%s", diff)
	}
	w.swap("--image=sluice:v1", 0, "0 of 5 nodes to move")
	w.swap("--image=sluice:v2", 2, "already runs Sluice")

	w.swap("--undo --yes --nodes=@-e", 0, "4 of 5 nodes.", "stays open")
	w.swap("--undo --yes -o json", 0, `"onSluice": 0`, `"open": false`)
	w.expectRestored()
	w.expect("a", putBack, "b", putBack, "c", putBack, "d", putBack, "e", putBack)
	w.swap("--undo", 0, "0 of 5 nodes to move")
}

func testFindings(t *testing.T) {
	w := newFleetWorld(t, "a", "b", "c")
	w.must(os.WriteFile(w.folder("b", "compare"), []byte(`{"affected": [
		{"area": "Ranges", "change": "They apply.", "impact": "major", "services": ["x/web"]}]}`), 0o600))
	w.must(os.WriteFile(w.folder("c", "doctor"), []byte(`{"checks": [
		{"check": "forwarding", "result": "fail", "finding": "It is off."},
		{"check": "conntrack-fill", "result": "warn", "finding": "It is filling."}]}`), 0o600))

	w.swap("--image=sluice:v1 --dry-run", 1, "stops major-difference: Ranges: They apply. (on @-b)\n- x/web",
		"stops forwarding: It is off. (on @-c)", "warning conntrack-fill", "--accept=major-difference,forwarding")
	w.swap("--image=sluice:v1", 1, "Go on? [y/N]", "nothing was changed")
	if generation := w.daemonSet().Generation; generation != w.before.Generation {
		t.Errorf("the DaemonSet has changed, to generation %d", generation)
	}
	w.swap(toSluice+"--accept=forwarding", 1, "Stopped: a check failed", "1 of 3 nodes.")
	w.expect("a", swapped, "b", untouched, "c", untouched)
	w.swap(toSluice+"--accept=forwarding,major-difference", 0, "3 of 3 nodes.")
}

func testFailures(t *testing.T) {
	w := newFleetWorld(t, "a", "b", "c", "d")
	w.plant("c", "black hole")
	w.swap(toSluice, 1, "Stopped: @-c: ", "no longer do, such as default/kubernetes", "Back on kube-proxy: @-b, @-c.")
	w.expect("a", swapped, "b", putBack, "c", putBack, "d", untouched)
	ds := w.daemonSet()
	if ds.Spec.UpdateStrategy.Type != appsv1.OnDeleteDaemonSetStrategyType ||
		ds.Spec.Template.Spec.Containers[0].Image != upstreamImage {
		t.Errorf("a new node would not get kube-proxy, or the others would not stay: %+v", ds.Spec)
	}
	w.plant("d", "deaf")
	w.untilTimeUp(w.swapLine(toSluice+"--nodes=@-d --timeout=%s"), "behind the API server", "Back on kube-proxy: @-d.")
	w.swap("--undo --yes", 0)
	w.expectRestored()
}

func testFirstFailure(t *testing.T) {
	w := newFleetWorld(t, "a", "b")
	w.plant("a", "crash")
	w.swap(toSluice, 1, "Stopped: @-a: Sluice has exited", "0 of 2 nodes.")
	w.expectRestored()
	w.expect("a", putBack, "b", untouched)
}

func testInterruptions(t *testing.T) {
	w := newFleetWorld(t, "a", "b")
	w.plant("a", "slow")
	plugin := w.startSwap(toSluice, "a", swapped)
	w.must(plugin.Process.Signal(os.Interrupt))
	if _ = plugin.Wait(); plugin.ProcessState.ExitCode() != 1 {
		t.Errorf("after an interrupt: %s", plugin.ProcessState)
	}
	w.expectRestored()
	w.expect("a", putBack)

	w.plant("a", "")
	w.plant("b", "slow")
	plugin = w.startSwap(toSluice, "b", swapped)
	w.must(plugin.Process.Kill())
	_ = plugin.Wait() // It reports the kill.
	w.plant("b", "")
	w.swap(toSluice, 0, "@-b: Sluice has not passed its checks", "2 of 2 nodes.")
	w.expect("a", retried, "b", retried)
	w.swap("--undo --yes", 0)
	w.expectRestored()
}

const viaOwnPlane = "sluice on nftables, sluice on iptables, kube-proxy"

func testUndoFromAnotherPlane(t *testing.T) {
	w := newFleetWorld(t, "a", "b", "c")
	w.swap(toSluice+"--nodes=@-a", 0)
	w.kubectl("set", "env", "ds/kube-proxy", "SLUICE_DATAPLANE=nftables")
	w.swap(toSluice+"--nodes=@-b", 0)
	w.swap("--undo --yes", 0, "their mode's own data plane: @-b.")
	w.expectRestored()
	w.expect("a", putBack, "b", "kube-proxy, "+viaOwnPlane, "c", untouched)
}

// kube-proxy must not start before Sluice has changed its plane, however the undo ends.
func testInterruptedUndo(t *testing.T) {
	w := newFleetWorld(t, "a", "b")
	w.kubectl("set", "image", "ds/kube-proxy", "kube-proxy=sluice:v1")
	w.awaitRollout()
	w.kubectl("set", "env", "ds/kube-proxy", "SLUICE_DATAPLANE=nftables")
	w.awaitRollout()
	const changing = swapped + ", sluice on nftables, sluice on iptables"
	w.plant("a", "slow")
	w.plant("b", "slow")

	plugin := w.startSwap("--undo --yes --nodes=@-a", "a", changing)
	w.must(plugin.Process.Signal(syscall.SIGTERM))
	w.change("a", func(s *report.Status) { s.Synced = true })
	_ = plugin.Wait() // It reports the interrupt.
	w.expect("a", changing+", kube-proxy")

	plugin = w.startSwap("--undo --yes", "b", changing)
	w.must(plugin.Process.Kill())
	_ = plugin.Wait() // It reports the kill.
	// The next run waits for the first rules. Here they never come, so it goes on in the end.
	got := w.run(w.swapLine("--undo --yes --timeout=1s"))
	if !strings.Contains(got.text, "that failed, so new connections may fail") {
		t.Errorf("the undo has not waited for the change of plane:\n%s", got.text)
	}
	w.change("b", func(s *report.Status) { s.Synced = true })
	w.swap("--undo --yes", 0)
	w.expectRestored()
}

func testUndoOfADeadSluice(t *testing.T) {
	w := newFleetWorld(t, "a")
	w.plant("a", "no image")
	w.kubectl("set", "image", "ds/kube-proxy", "kube-proxy=sluice:v1")
	w.awaitRollout()
	w.swap("--undo --yes", 0, "1 of 1 node to move to "+upstreamImage)
	w.expectRestored()
	w.expect("a", putBack)
}

func testRelapse(t *testing.T) {
	w := newFleetWorld(t, "a", "b", "c")
	w.swap(toSluice+"--nodes=@-a", 0)
	w.change("a", func(s *report.Status) { s.Healthy = false })
	w.swap(toSluice, 1, "stops relapse: Sluice has passed its checks, but now: sluice is unhealthy (on @-a)")
	w.change("a", func(s *report.Status) { s.Healthy = true })

	w.duringDoctor("c", func() { w.change("b", func(s *report.Status) { s.Healthy = false }) },
		"sluice is unhealthy (on @-b)", "--accept=relapse")
	w.expect("a", swapped, "b", swapped, "c", untouched)
}

// duringDoctor runs a swap that must stop, and makes a change while a node's doctor has yet to answer.
func (w *fleetWorld) duringDoctor(node string, change func(), phrases ...string) {
	w.Helper()
	w.must(exec.Command("mkfifo", w.folder(node, "doctor")).Run())
	done := make(chan outcome, 1)
	go func() { done <- w.run(w.swapLine(toSluice)) }()
	doctor, err := os.OpenFile(w.folder(node, "doctor"), os.O_WRONLY, 0)
	w.must(err)
	change()
	fmt.Fprint(doctor, "{}")
	w.must(doctor.Close())
	w.must((<-done).is(1, phrases...))
}

func testUndoWithoutARecord(t *testing.T) {
	w := newFleetWorld(t, "a")
	w.kubectl("set", "image", "ds/kube-proxy", "kube-proxy=sluice:v1")
	w.awaitRollout()
	w.kubectl("set", "env", "ds/kube-proxy", "SLUICE_DATAPLANE=nftables")
	w.awaitRollout()
	w.swap(toSluice, 2, "already runs Sluice")
	w.swap("--undo --yes", 0, "to move to "+upstreamImage)
	w.expectRestored()
	w.expect("a", swapped+", "+viaOwnPlane)
}

func testNodeDown(t *testing.T) {
	w := newFleetWorld(t, "a", "b")
	w.kubectl("patch", "node", "@-b", "--subresource=status", "-p",
		`{"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}}`)
	w.swap(toSluice, 1, "not Ready, and so not moved: @-b", "stays open")
	w.expect("a", swapped, "b", untouched)
	w.swap(toSluice+"--accept=not-ready", 0)
	w.awaitRollout()
	w.swap("--undo --yes", 0, "not waited for: @-b")
	w.expectRestored()
	w.expect("a", putBack)
}

func testWrittenBack(t *testing.T) {
	w := newFleetWorld(t, "a", "b")
	w.duringDoctor("a", func() {
		w.kubectl("patch", "ds/kube-proxy", "-p", `{"spec": {"updateStrategy": {"type": "RollingUpdate"}}}`)
	}, "something else has changed the DaemonSet")
	w.expect("a", untouched, "b", untouched)
}

func testSwapMistakes(t *testing.T) {
	w := newFleetWorld(t, "a")
	for flags, want := range map[string]string{
		"":                            "either --image",
		toSluice + "--undo":           "either --image",
		toSluice + "--nodes=":         "the choice of nodes is empty",
		toSluice + "--selector=":      "the choice of nodes is empty",
		toSluice + "--nodes=none":     `there is no node "none"`,
		toSluice + "-l none=such":     `matches "none=such"`,
		toSluice + "--max-batch=0":    "must be positive",
		toSluice + "--daemonset=none": "there is no DaemonSet @/none",
		"--image=" + upstreamImage:    "give Sluice's",
	} {
		w.swap(flags, 2, want)
	}
	w.kubectl("annotate", "ds/kube-proxy", "sluice/swap={}")
	w.swap("--undo", 2, "is no record of a swap")
}
