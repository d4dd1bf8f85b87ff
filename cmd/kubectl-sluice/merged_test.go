package main

import (
	"reflect"
	"testing"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/sluice/sluice/internal/ask/result"
	"github.com/sluice/sluice/pkg/report"
)

// cannedKubectl answers for the pods a and b.
const cannedKubectl = `#!/bin/sh
shared='{"check": "slices", "result": "warn", "finding": "One is stray.", "consequence": "C.", "fix": "F."}'
case "$*" in
*nonsense*) echo "Error: there is no such thing" >&2; echo "command terminated with exit code 2" >&2; exit 2 ;;
*" a "*doctor*) echo '{"checks": [{"check": "fill", "result": "pass", "finding": "1%"},
	{"check": "forwarding", "result": "pass", "finding": "On."}, '$shared']}' ;;
*" b "*doctor*) echo '{"checks": [{"check": "fill", "result": "pass", "finding": "2%"},
	{"check": "forwarding", "result": "fail", "finding": "Off.", "consequence": "C.", "fix": "F."}, '$shared']}'
	echo "command terminated with exit code 1" >&2; exit 1 ;;
*" a "*top*) echo '{"seconds": 3, "services": [{"service": "x/db", "newPerSecond": 5, "refused": 9},
	{"service": "x/web", "newPerSecond": 4, "open": 1}]}' ;;
*" b "*top*) echo '{"seconds": 3, "services": [{"service": "x/web", "newPerSecond": 3, "open": 2}]}' ;;
*explain*) echo '{"frontends": [{"service": "'$WORLD'/web", "verdict": "forwarded",
	"endpoints": [{"address": "10.244.0.2:80", "share": 1}],
	"leftOut": [{"address": "10.244.0.3:80", "reason": "not ready"}]}]}'
	echo "command terminated with exit code 1" >&2; exit 1 ;;
*) echo "error: no connection" >&2; exit 1 ;;
esac
`

func TestDoctorAndTopMergeAllNodes(t *testing.T) {
	w := newWorld(t)
	useKubectl(t, w, cannedKubectl)
	w.addNode("a", newProxy(report.Versions{}))
	w.addNode("b", newProxy(report.Versions{}))
	w.addNode("c", upstream)

	w.must(w.run("doctor -l world=@").is(1, `3 nodes

pass fill Passed, with findings that differ by node. (2 nodes)
pass forwarding On. (1 node)
fail forwarding Off. (on @-b)
Consequence: C.
Fix: F.
warn slices One is stray. (on @-a, @-b)
`, "could-not-check all The node runs kube-proxy. (on @-c)"))
	w.must(w.run("doctor -l world=@ nonsense").is(2, "Error: there is no such thing"))
	w.must(w.run("top -l world=@").is(0, "through 2 nodes in 3s", "\nx/web 7.0 3 0 0", "\nx/db 5.0 0 0 9",
		"Note: @-c: not counted, as the node runs kube-proxy"))
	w.must(w.run("top -l world=@ --sort refused --limit=1").is(0, "\nx/db ", "and 1 more"))

	w.addNode("d", newProxy(report.Versions{}))
	w.must(w.run("top -l world=@ -o json").is(3, `"newPerSecond": 7`, "@-d: not counted", "error: no connection"))
}

func TestTheSumOfNodesMissesNoColumn(t *testing.T) {
	var row, sum result.Traffic
	for _, field := range reflect.ValueOf(&row).Elem().Fields() {
		if field.CanUint() || field.CanFloat() {
			field.Set(reflect.ValueOf(1).Convert(field.Type()))
		}
	}
	if sum.Add(row); sum != row {
		t.Errorf("got %+v, want %+v", sum, row)
	}
}

func TestExplainNamesPodsAndNodes(t *testing.T) {
	w := newWorld(t)
	useKubectl(t, w, cannedKubectl)
	t.Setenv("WORLD", w.name)
	w.addNode("a", newProxy(report.Versions{}))
	endpoint := func(address, pod string, ready bool) discoveryv1.Endpoint {
		return discoveryv1.Endpoint{
			Addresses: []string{address}, NodeName: new("far"),
			Conditions: discoveryv1.EndpointConditions{Ready: &ready},
			TargetRef:  &corev1.ObjectReference{Kind: "Pod", Name: pod},
		}
	}
	_, err := api.Client.DiscoveryV1().EndpointSlices(w.name).Create(t.Context(), &discoveryv1.EndpointSlice{
		ObjectMeta:  metav1.ObjectMeta{Name: "web", Labels: map[string]string{discoveryv1.LabelServiceName: "web"}},
		AddressType: discoveryv1.AddressTypeIPv4,
		Endpoints: []discoveryv1.Endpoint{
			endpoint("10.244.0.2", "web-1", true), endpoint("10.244.0.2", "ended", false),
			endpoint("10.244.0.3", "web-2", false),
		},
	}, metav1.CreateOptions{})
	w.must(err)
	w.must(w.run("explain web --node @-a").is(1, "10.244.0.2:80 web-1 on far 100.0%", ":80 web-2 on far not ready"))
	w.must(w.run("explain web --node @-a -o json").is(1, `"pod": "web-1"`, `"node": "far"`))
}
