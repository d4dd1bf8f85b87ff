package main

import (
	"reflect"
	"testing"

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
