package main

import (
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// It is not parallel, since a node is behind on any test's Services.
func TestNodesThatCannotRunSluiceAreSkipped(t *testing.T) {
	w := newWorld(t)
	add := func(name, label, value string, taints ...corev1.Taint) {
		node := &corev1.Node{ObjectMeta: w.meta(w.name + "-" + name), Spec: corev1.NodeSpec{Taints: taints}}
		node.Labels[label] = value
		_, err := api.Client.CoreV1().Nodes().Create(w.Context(), node, metav1.CreateOptions{})
		w.must(err)
	}
	add("windows", corev1.LabelOSStable, "windows")
	w.must(w.createPod("windows", "windows", upstream))
	add("fargate", "eks.amazonaws.com/compute-type", "fargate")
	add("labelled", "type", "virtual-kubelet")
	add("tainted", corev1.LabelOSStable, "linux",
		corev1.Taint{Key: "virtual-kubelet.io/provider", Effect: "NoSchedule"})
	w.service(nil, "a")
	w.must(w.run("nodes -l world=@").is(1, "none can run Sluice"))

	w.addNode("good", newProxy(w.now()))
	w.must(w.run("nodes -l world=@ --node-timeout=1m").
		is(0, "skipped - it is a Fargate node", "4 skipped: all healthy"))
	w.must(w.run("wait svc/web -l world=@").is(0, "1 of 1 node", "@-windows it does not run Linux"))

	add("bare", corev1.LabelOSStable, "linux")
	w.must(w.run("nodes -l world=@ --node-timeout=1m").is(1, "1 in trouble"))
	w.untilTimeUp("wait svc/web -l world=@ --timeout=%s", "1 of 2 nodes", "it has no proxy pod")
}
