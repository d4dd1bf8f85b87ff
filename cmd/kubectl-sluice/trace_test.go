package main

import (
	"testing"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/sluice/sluice/pkg/report"
)

// tracingKubectl answers only if it is asked on the client's node, about the client's address.
const tracingKubectl = `#!/bin/sh
case "$*" in
*" a "*"trace svc/web "*--from=10.244.0.7*) echo "Waiting" >&2
	echo '{"verdict": "unanswered", "outcomes": [{"verdict": "unanswered", "connections": 3, "protocol": "TCP",
	"service": "'$WORLD'/web", "to": "10.96.0.9:80", "endpoint": "10.244.1.2:8080", "source": "10.244.0.7"}]}'
	echo "command terminated with exit code 1" >&2; exit 1 ;;
*) echo "Error: no such Service" >&2; echo "command terminated with exit code 4" >&2; exit 4 ;;
esac
`

func TestTraceRunsOnTheClientsNodeAndNamesThePod(t *testing.T) {
	w := newWorld(t)
	useKubectl(t, w, tracingKubectl)
	t.Setenv("WORLD", w.name)
	w.addNode("a", newProxy(report.Versions{}))
	w.must(w.createPod("client", "a", silent, func(p *corev1.Pod) {
		p.Labels, p.Spec.HostNetwork, p.Status.PodIPs = nil, false, []corev1.PodIP{{IP: "10.244.0.7"}}
	}))
	_, err := api.Client.DiscoveryV1().EndpointSlices(w.name).Create(t.Context(), &discoveryv1.EndpointSlice{
		ObjectMeta:  metav1.ObjectMeta{Name: "web", Labels: map[string]string{discoveryv1.LabelServiceName: "web"}},
		AddressType: discoveryv1.AddressTypeIPv4,
		Endpoints: []discoveryv1.Endpoint{{
			Addresses: []string{"10.244.1.2"}, NodeName: new("far"),
			TargetRef: &corev1.ObjectReference{Kind: "Pod", Name: "web-1"},
		}},
	}, metav1.CreateOptions{})
	w.must(err)
	w.must(w.run("trace svc/web --from pod/client").is(1, "Waiting",
		"3 connections to 10.96.0.9:80/TCP: sent to pod web-1 (10.244.1.2:8080) on node far, and unanswered",
		"sluice trace 10.244.1.2:8080/tcp --from 10.244.0.7"))
	w.must(w.run("trace svc/web --from pod/client -o json").is(1, `"pod": "web-1"`, `"node": "far"`))
	w.must(w.run("trace svc/wbe --from pod/client").is(4, "no such Service"))
}
