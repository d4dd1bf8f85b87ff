package main

import (
	"testing"

	"github.com/sluice/sluice/internal/ask/admin"
	"github.com/sluice/sluice/internal/ask/cli"
	"github.com/sluice/sluice/pkg/report"
)

// fixedNode is a daemon that stays in one state.
type fixedNode struct {
	admin.Node
	status report.Status
}

func (n fixedNode) Status() report.Status { return n.status }

func TestStatusExitCodes(t *testing.T) {
	for _, c := range []struct {
		healthy, synced bool
		commandCase
	}{
		{true, true, commandCase{"", 0, "on n1: healthy"}},
		{true, true, commandCase{"-o json", 0, `"node": "n1"`}},
		{true, false, commandCase{"", cli.ExitBadAnswer, "on n1: starting"}},
		{false, true, commandCase{"-o json", cli.ExitBadAnswer, `"healthy": false`}},
		{true, true, commandCase{"-o yaml", cli.ExitBadInput, "must be text or json"}},
		{true, true, commandCase{"now", cli.ExitBadInput, `"now"`}},
		{true, true,
			commandCase{"--admin-socket=/nowhere/s", cli.ExitUnreachable, "cannot reach the daemon at /nowhere/s"}},
	} {
		serveNode(t, fixedNode{status: report.Status{Node: "n1", Healthy: c.healthy, Synced: c.synced}})
		c.check(t, newStatusCommand(), "")
	}
}
