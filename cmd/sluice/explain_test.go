package main

import (
	"context"
	"encoding/json"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/spf13/cobra"
	"github.com/vishvananda/netlink"

	"github.com/sluice/sluice/internal/ask/admin"
	"github.com/sluice/sluice/internal/ask/cli"
	"github.com/sluice/sluice/internal/source/manifest"
	"github.com/sluice/sluice/pkg/iptrestore"
	"github.com/sluice/sluice/pkg/nodeport"
	"github.com/sluice/sluice/pkg/proxier"
	"github.com/sluice/sluice/pkg/report"
	"github.com/sluice/sluice/pkg/serving"
	"github.com/sluice/sluice/test/lab"
)

func TestExplainOffline(t *testing.T) {
	for _, c := range []commandCase{
		{"default/web", 0, "10.244.0.5:8080  on n2  100.0%"},
		{"10.96.0.10:80/tcp", 0, "10.244.0.6:8080  not ready"},
		{"10.96.0.10:80 --cluster-cidr=10.244.0.0/16 --from=10.244.3.3", 0, "source kept"},
		{"10.96.0.10:80 --cluster-cidr=10.244.0.0/16 --from=203.0.113.9", 0, "masqueraded"},
		{"30080", cli.ExitBadAnswer, "rejected"},
		{"30080 -o json", cli.ExitBadAnswer, `"verdict": "rejected"`},
		{"default/wbe", cli.ExitNotAService, "Did you mean default/web"},
		{"10.96.0.10:81", cli.ExitNotAService, "not a Service"},
		{"default/web --from=pod", cli.ExitBadInput, "--from must be an IP address"},
		{"default/web default/empty", cli.ExitBadInput, "name one TARGET"},
	} {
		c.args += " -f -"
		c.check(t, newExplainCommand(), shopManifests)
	}
}

func TestAnAssumedNodeIsNamedWhereItMatters(t *testing.T) {
	host, err := os.Hostname()
	failOn(t, err)
	local := strings.Replace(shopManifests, "spec: {", "spec: {internalTrafficPolicy: Local, ", 1)
	hinted := strings.Replace(shopManifests, "nodeName: n2", "hints: {forZones: [{name: a}]}", 1)
	const node = "---\n{apiVersion: v1, kind: Node, metadata: {name: n2}}\n"
	for _, c := range []struct {
		command              func() *cobra.Command
		args, stdin, assumed string
	}{
		{newExplainCommand, "default/web", local, host},
		{newExplainCommand, "default/web", hinted, host},
		{newExplainCommand, "default/web --hostname-override=n2", local, "n2"},
		{newExplainCommand, "192.0.2.10:30080", shopManifests, host},
		{newExplainCommand, "default/web", local + node, ""},
		{newExplainCommand, "default/web", shopManifests, ""},
		{newExplainCommand, "default/wbe", local, ""},
		{newRenderCommand, "", local, host},
		{newRenderCommand, "", local + node, ""},
	} {
		_, stderr, _ := execute(c.command(), c.args+" -f -", c.stdin)
		want := `assuming the node "` + strings.ToLower(c.assumed) + `" (see --hostname-override)`
		if c.assumed == "" && strings.Contains(stderr, "Warning") ||
			c.assumed != "" && !strings.Contains(stderr, want) {
			t.Errorf("%s %s: want the assumed node %q, got %q", c.command().Name(), c.args, c.assumed, stderr)
		}
	}
}

func TestExplainNeedsADaemonOrAFile(t *testing.T) {
	t.Setenv("SLUICE_ADMIN_SOCKET", filepath.Join(t.TempDir(), "none"))
	commandCase{"default/web", cli.ExitUnreachable, "no such socket"}.check(t, newExplainCommand(), "")
	commandCase{"default/web --masquerade-all", cli.ExitBadInput, "--masquerade-all needs -f"}.check(t,
		newExplainCommand(), "")
}

// serveNode answers for node on the socket that the commands will use.
func serveNode(t *testing.T, node admin.Node) {
	socket := filepath.Join(t.TempDir(), "s")
	t.Setenv("SLUICE_ADMIN_SOCKET", socket)
	server, err := admin.Listen(socket)
	failOn(t, err)
	runUntilEnd(t, func() error { return server.Serve(t.Context(), node) })
}

func runUntilEnd(t *testing.T, run func() error) {
	var wg sync.WaitGroup
	wg.Go(func() {
		if err := run(); err != nil && t.Context().Err() == nil {
			t.Error(err)
		}
	})
	t.Cleanup(wg.Wait)
}

// startShop runs a proxy for shopManifests, and returns once its rules are in.
func startShop(t *testing.T, backend iptrestore.Backend) {
	t.Cleanup(func() { failOn(t, proxier.Cleanup(context.Background(), backend)) })
	p, err := proxier.New(t.Context(), proxier.Config{
		Options: serving.Options{NodeName: "n1", MasqueradeBit: 14},
		Backend: backend, NodePortHold: nodeport.Off, SyncPeriod: time.Minute,
	})
	failOn(t, err)
	manifests, err := manifest.Read([]string{manifest.Stdin}, strings.NewReader(shopManifests), "n1")
	failOn(t, err)
	p.Apply((*proxier.Update)(manifests.Update))
	runUntilEnd(t, func() error { return p.Run(t.Context()) })
	serveNode(t, p)
	failOn(t, lab.Eventually(t.Context(), time.Minute, func() error {
		_, _, err := execute(newStatusCommand(), "", "")
		return err
	}))
}

func TestExplainCountsRealConnections(t *testing.T) {
	lo, err := netlink.LinkByName("lo")
	failOn(t, err)
	for _, address := range []string{"10.244.0.5", "10.96.0.10"} {
		addr := &netlink.Addr{IPNet: netlink.NewIPNet(net.ParseIP(address))}
		failOn(t, netlink.AddrAdd(lo, addr))
		defer func() { failOn(t, netlink.AddrDel(lo, addr)) }()
	}
	endpoint, err := net.Listen("tcp", "10.244.0.5:8080")
	failOn(t, err)
	defer endpoint.Close()

	for _, backend := range []iptrestore.Backend{iptrestore.NFT, iptrestore.Legacy} {
		t.Run(string(backend), func(t *testing.T) {
			startShop(t, backend)
			const connections = 3
			for range connections {
				conn, err := net.DialTimeout("tcp", "10.96.0.10:80", time.Minute)
				failOn(t, err)
				conn.Close()
			}
			rule, notes := explainDNAT(t, "")
			if rule.Counters == nil || rule.Counters.Packets != connections || len(notes) > 0 {
				t.Errorf("%s: counters %+v after %d connections; notes %q", rule.Text, rule.Counters, connections,
					notes)
			}
			if rule, _ := explainDNAT(t, "--counters=false"); rule.Counters != nil {
				t.Error("--counters=false has read them")
			}

			broken := t.TempDir()
			for _, suffix := range []string{"", "-save", "-restore"} {
				failOn(t, os.WriteFile(filepath.Join(broken, "iptables-"+string(backend)+suffix),
					[]byte("#!/bin/sh\nexit 1\n"), 0o755))
			}
			t.Setenv("PATH", broken)
			rule, notes = explainDNAT(t, "")
			if rule.Counters != nil || len(notes) != 1 ||
				!strings.Contains(notes[0], "cannot read the packet counters") {
				t.Errorf("without iptables: counters %+v, notes %q", rule.Counters, notes)
			}

			explain := newExplainCommand()
			explain.SetContext(t.Context())
			names, _ := explain.ValidArgsFunction(explain, nil, "default/w")
			if !slices.Equal(names, []string{"default/web"}) {
				t.Errorf("completion offers %q", names)
			}
		})
	}
}

// explainDNAT returns the rule that sends connections to the shop's endpoint.
func explainDNAT(t *testing.T, flags string) (report.Rule, []string) {
	t.Helper()
	stdout, _, err := execute(newExplainCommand(), "10.96.0.10:80 -o json "+flags, "")
	failOn(t, err)
	var e report.Explanation
	failOn(t, json.Unmarshal([]byte(stdout), &e))
	i := slices.IndexFunc(e.Frontends[0].Rules, func(r report.Rule) bool {
		return strings.Contains(r.Text, "10.244.0.5:8080")
	})
	if i < 0 {
		t.Fatalf("no rule leads to the endpoint: %s", stdout)
	}
	return e.Frontends[0].Rules[i], e.Notes
}

func TestCountersFollowAShiftedRule(t *testing.T) {
	chain := []iptrestore.CountedRule{
		{Rule: "-j A", Packets: 1}, {Rule: "-j B", Packets: 2}, {Rule: "-j A", Packets: 3},
	}
	for rule, want := range map[report.Rule]uint64{
		{Index: 3, Text: "-j A"}: 3, {Index: 1, Text: "-j B"}: 2, {Index: 9, Text: "-j B"}: 2,
	} {
		if got := countersOf(&rule, chain); got == nil || got.Packets != want {
			t.Errorf("%+v: got %+v, want %d packets", rule, got, want)
		}
	}
	if got := countersOf(&report.Rule{Index: 1, Text: "-j C"}, chain); got != nil {
		t.Errorf("a missing rule got another's counters: %+v", got)
	}
}
