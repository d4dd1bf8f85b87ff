package main

import (
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/sluice/sluice/pkg/report"
)

// tracingKubectl answers only if it is asked on the client's node, about the client's address.
const tracingKubectl = `#!/bin/sh
case "$*" in
*" a "*"trace svc/web "*--from=10.244.0.7*) echo "Waiting" >&2; echo "dropped on this node"
	echo "command terminated with exit code 1" >&2; exit 1 ;;
*) echo "Error: no such Service" >&2; echo "command terminated with exit code 4" >&2; exit 4 ;;
esac
`

func TestTraceRunsOnTheClientsNode(t *testing.T) {
	w := newWorld(t)
	useKubectl(t, w, tracingKubectl)
	w.addNode("a", newProxy(report.Versions{}))
	w.must(w.createPod("client", "a", silent, func(p *corev1.Pod) {
		p.Labels, p.Spec.HostNetwork, p.Status.PodIPs = nil, false, []corev1.PodIP{{IP: "10.244.0.7"}}
	}))
	w.must(w.run("trace svc/web --from pod/client").is(1, "Waiting", "dropped on this node"))
	w.must(w.run("trace svc/wbe --from pod/client").is(4, "no such Service"))
}
