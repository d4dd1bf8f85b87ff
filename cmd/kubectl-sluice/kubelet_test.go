package main

import (
	"context"
	"fmt"
	"math"
	"net"
	"net/http"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/sluice/sluice/pkg/report"
	"github.com/sluice/sluice/test/lab"
)

// nodeKubectl stands in for a visitor's commands. The kubelets link each pod to its node's
// folder, in which a file takes the place of the answer that all is well.
const nodeKubectl = `#!/bin/sh
while [ "$1" != exec ]; do shift; done
node=$NODES/${2#--namespace=}/$3
while [ "$1" != sluice ]; do shift; done
if [ -e "$node/$2" ]; then cat "$node/$2"
elif [ "$2" = dial ]; then echo "[$(sed 's/.*/"&"/' | paste -sd,)]"
else echo {}
fi
`

const (
	upstreamImage = "registry.example/kube-proxy:v1.34.3"
	podRange      = "198.19.0.0/16"
)

var realKubectl string

// startControllers runs the real DaemonSet controller until the test ends.
func startControllers(t *testing.T) {
	w := newWorld(t)
	var err error
	realKubectl, err = lab.FindBinary("kubectl")
	w.must(err)
	useKubectl(t, w, nodeKubectl)
	t.Setenv("NODES", t.TempDir())
	w.must(exec.Command("ip", "route", "replace", "local", podRange, "dev", "lo").Run())
	binary, err := lab.FindBinary("kube-controller-manager")
	w.must(err)
	manager := exec.CommandContext(t.Context(), binary, "--kubeconfig="+api.AdminKubeconfig, "--controllers=daemonset",
		"--leader-elect=false", "--secure-port=0", "--kube-api-qps=1000", "--kube-api-burst=1000")
	w.must(manager.Start())
	t.Cleanup(func() { _ = manager.Wait() }) // It reports the kill.
}

// fleetWorld has a DaemonSet of kube-proxy, and stands in for its nodes' scheduler, kubelets and proxies.
type fleetWorld struct {
	*world
	port   int
	before *appsv1.DaemonSet

	mu sync.Mutex
	// faults says how Sluice fails on a node: "crash", "no image", "deaf", "slow" or "black hole".
	faults map[string]string
	// started has each node's proxies, in order.
	started map[string][]string
	proxies map[netip.Addr]http.Handler
	// sluices has each node's most recent Sluice.
	sluices map[string]*proxy
}

func newFleetWorld(t *testing.T, nodes ...string) *fleetWorld {
	t.Parallel()
	w := &fleetWorld{
		world: newWorld(t), faults: map[string]string{}, started: map[string][]string{},
		proxies: map[netip.Addr]http.Handler{}, sluices: map[string]*proxy{},
	}
	listener, err := net.Listen("tcp", ":0")
	w.must(err)
	server := &http.Server{Handler: w}
	go func() { _ = server.Serve(listener) }()
	w.port = listener.Addr().(*net.TCPAddr).Port
	for _, name := range nodes {
		w.join(name)
	}
	var kubelets sync.WaitGroup
	kubelets.Go(func() {
		for ; t.Context().Err() == nil; time.Sleep(100 * time.Millisecond) {
			w.runPods(t.Context())
		}
	})
	t.Cleanup(func() {
		kubelets.Wait()
		server.Close()
	})

	labels := map[string]string{"k8s-app": "kube-proxy"}
	w.before, err = api.Client.AppsV1().DaemonSets(w.name).Create(t.Context(), &appsv1.DaemonSet{
		ObjectMeta: w.meta("kube-proxy"),
		Spec: appsv1.DaemonSetSpec{
			Selector: &metav1.LabelSelector{MatchLabels: labels},
			UpdateStrategy: appsv1.DaemonSetUpdateStrategy{RollingUpdate: &appsv1.RollingUpdateDaemonSet{
				MaxSurge: new(intstr.FromInt(1)), MaxUnavailable: new(intstr.FromInt(0)),
			}},
			Template: corev1.PodTemplateSpec{ObjectMeta: metav1.ObjectMeta{Labels: labels}, Spec: corev1.PodSpec{
				HostNetwork: true, NodeSelector: map[string]string{"world": w.name},
				Containers: []corev1.Container{{Name: "kube-proxy", Image: upstreamImage}},
			}},
		},
	}, metav1.CreateOptions{FieldManager: "kubeadm"})
	w.must(err)
	w.awaitRollout()
	return w
}

func (w *fleetWorld) folder(elements ...string) string {
	return filepath.Join(append([]string{os.Getenv("NODES"), w.name}, elements...)...)
}

func (w *fleetWorld) join(name string) {
	w.must(os.MkdirAll(w.folder(name), 0o700))
	w.must(w.createNode(name, corev1.ConditionTrue))
	w.kubectl("patch", "node", "@-"+name, "--type=merge", "-p", `{"spec": {"taints": null}}`)
}

// kubectl runs the real one.
func (w *fleetWorld) kubectl(args ...string) {
	w.Helper()
	for i := range args {
		args[i] = strings.ReplaceAll(args[i], "@", w.name)
	}
	out, err := exec.Command(realKubectl, append(args, "--kubeconfig="+api.AdminKubeconfig, "--namespace="+w.name,
		"--cache-dir="+filepath.Join(os.Getenv("NODES"), "cache"))...).CombinedOutput()
	if err != nil {
		w.Fatalf("kubectl %s: %v\n%s", args, err, out)
	}
}

func (w *fleetWorld) ServeHTTP(out http.ResponseWriter, r *http.Request) {
	w.mu.Lock()
	proxy := w.proxies[r.Context().Value(http.LocalAddrContextKey).(*net.TCPAddr).AddrPort().Addr().Unmap()]
	w.mu.Unlock()
	proxy.ServeHTTP(out, r)
}

// runPods takes each pod one step on. What fails is tried again in the next pass.
func (w *fleetWorld) runPods(ctx context.Context) {
	pods := api.Client.CoreV1().Pods(w.name)
	list, err := pods.List(ctx, metav1.ListOptions{})
	if err != nil {
		return
	}
	for _, pod := range list.Items {
		switch {
		case pod.DeletionTimestamp != nil:
			_ = pods.Delete(ctx, pod.Name, metav1.DeleteOptions{GracePeriodSeconds: new(int64(0))})
		case pod.Spec.NodeName == "":
			term := pod.Spec.Affinity.NodeAffinity.RequiredDuringSchedulingIgnoredDuringExecution.NodeSelectorTerms[0]
			_ = pods.Bind(ctx, &corev1.Binding{
				ObjectMeta: metav1.ObjectMeta{Name: pod.Name},
				Target:     corev1.ObjectReference{Kind: "Node", Name: term.MatchFields[0].Values[0]},
			}, metav1.CreateOptions{})
		case pod.Status.Phase == corev1.PodPending:
			w.startPod(ctx, &pod)
		}
	}
}

func (w *fleetWorld) startPod(ctx context.Context, pod *corev1.Pod) {
	w.mu.Lock()
	defer w.mu.Unlock()
	node, container := strings.TrimPrefix(pod.Spec.NodeName, w.name+"-"), pod.Spec.Containers[0]
	address := netip.AddrFrom4([4]byte{198, 19, 0, byte(len(w.proxies) + 1)})
	name, fault, handler := "kube-proxy", "", upstream
	if !strings.Contains(container.Image, "kube-proxy") {
		plane := "iptables"
		if slices.Contains(container.Env, corev1.EnvVar{Name: "SLUICE_DATAPLANE", Value: "nftables"}) {
			plane = "nftables"
		}
		name, fault = "sluice on "+plane, w.faults[node]
		position := uint64(math.MaxInt64)
		if fault == "deaf" {
			position = 1
		}
		sluice := newProxy(report.Versions{Services: position, EndpointSlices: position}).
			with(func(s *report.Status) { s.Mode, s.Dataplane, s.Synced = "iptables", plane, fault != "slow" })
		handler = sluice
		if len(pod.OwnerReferences) > 0 {
			w.sluices[node] = sluice
		}
	}
	w.proxies[address] = handler
	status := corev1.ContainerStatus{
		Name: container.Name, Ready: true, State: corev1.ContainerState{Running: &corev1.ContainerStateRunning{}},
	}
	isProxy := len(pod.OwnerReferences) > 0
	if isProxy && fault == "crash" {
		status.RestartCount = 1
	} else if isProxy && fault == "no image" {
		status.State = corev1.ContainerState{Waiting: &corev1.ContainerStateWaiting{Reason: "ImagePullBackOff"}}
	}
	pod.Status = corev1.PodStatus{
		Phase: corev1.PodRunning, PodIPs: []corev1.PodIP{{IP: address.String()}},
		Conditions:        []corev1.PodCondition{{Type: corev1.PodReady, Status: corev1.ConditionTrue}},
		ContainerStatuses: []corev1.ContainerStatus{status},
	}
	_ = os.Symlink(node, w.folder(pod.Name)) // It may be there from the last pass.
	if isProxy && fault == "black hole" {
		_ = os.WriteFile(w.folder(node, "dial"), []byte("[]"), 0o600) // The test misses the fault if this fails.
	} else if isProxy {
		_ = os.Remove(w.folder(node, "dial"))
	}
	_, err := api.Client.CoreV1().Pods(w.name).UpdateStatus(ctx, pod, metav1.UpdateOptions{})
	if err == nil && isProxy {
		w.started[node] = append(w.started[node], name)
	}
}

func (w *fleetWorld) plant(node, fault string) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.faults[node] = fault
}

// change edits the status of the Sluice that runs on a node.
func (w *fleetWorld) change(node string, edit func(*report.Status)) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.sluices[node].with(edit)
}

func (w *fleetWorld) daemonSet() *appsv1.DaemonSet {
	w.Helper()
	ds, err := api.Client.AppsV1().DaemonSets(w.name).Get(w.Context(), "kube-proxy", metav1.GetOptions{})
	w.must(err)
	return ds
}

// awaitRollout waits until the controller has nothing left to do.
func (w *fleetWorld) awaitRollout() {
	w.Helper()
	w.must(lab.Eventually(w.Context(), patience, func() error {
		ds := w.daemonSet()
		s := ds.Status
		pods, err := api.Client.CoreV1().Pods(w.name).
			List(w.Context(), metav1.ListOptions{LabelSelector: "k8s-app=kube-proxy"})
		w.must(err)
		nodes, err := api.Client.CoreV1().Nodes().
			List(w.Context(), metav1.ListOptions{LabelSelector: "world=" + w.name})
		w.must(err)
		if all := int32(len(nodes.Items)); s.ObservedGeneration < ds.Generation || s.NumberReady != all ||
			s.UpdatedNumberScheduled != all || len(pods.Items) != len(nodes.Items) {
			return fmt.Errorf("%d pods, and %+v", len(pods.Items), s)
		}
		return nil
	}))
}

// history tells the proxies that have run on a node, in order.
func (w *fleetWorld) history(node string) string {
	w.mu.Lock()
	defer w.mu.Unlock()
	return strings.Join(w.started[node], ", ")
}
