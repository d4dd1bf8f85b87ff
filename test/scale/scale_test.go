package main

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/sluice/sluice/test/lab"
	"github.com/sluice/sluice/test/scale/results"
)

func TestMain(m *testing.M) {
	lab.Enter()
	os.Exit(m.Run())
}

// scale runs the command, as briefly as it can be run, and returns its figures.
func scale(t *testing.T, args ...string) (*results.Set, error) {
	t.Helper()
	out := t.TempDir()
	cmd := newCommand()
	cmd.SetOut(t.Output())
	cmd.SetErr(t.Output())
	cmd.SetArgs(append([]string{
		"--out=" + out, "--cache=" + t.TempDir(), "--starts=1", "--samples=1", "--connects=2000",
		"--conntrack-entries=1000",
		"--churn=500ms", "--churn-rate=40", "--idle=100ms", "--hold=200ms", "--quiet=100ms", "--settle=0",
		"--stall-size=0.04",
	}, args...))
	errRun := cmd.ExecuteContext(t.Context())
	set, err := results.Load(out)
	if err != nil {
		t.Fatal(err)
	}
	return set, errRun
}

// TestSluiceOnASmallProfile checks that every measurement ends with a figure,
// and that no connection goes astray. It says nothing about speed.
func TestSluiceOnASmallProfile(t *testing.T) {
	const profile = "8x110"
	sluice, err := lab.ProxyBinary(t.TempDir())
	if err != nil {
		t.Fatal(err)
	}
	set, err := scale(t, "--sluice="+sluice, "--profiles="+profile,
		"--proxies=sluice-nft,sluice-legacy,sluice-nftables")
	if err != nil {
		t.Fatal(err)
	}
	for _, proxy := range []string{results.SluiceNFT, results.SluiceLegacy, results.SluiceNFTables} {
		for _, metric := range results.Metrics() {
			f, ok := set.Get(results.Key{Profile: profile, Proxy: proxy, Metric: metric})
			if want := applies(metric, proxy); ok != want || f.GaveUp {
				t.Errorf("%s: %s: measured is %v, want %v; gave up is %v", proxy, metric, ok, want, f.GaveUp)
			} else if ok && !plausible(f) {
				t.Errorf("%s: %s", proxy, f.Line())
			}
		}
	}
}

func applies(metric results.Metric, proxy string) bool {
	switch metric {
	case results.LockShare, results.LockRelease, results.LockRival:
		return proxy == results.SluiceLegacy
	case results.BalanceCPU, results.BalancePause:
		return strings.HasSuffix(proxy, "+lc")
	case results.StallRejected, results.RejectedReturn:
		return proxy != results.SluiceNFTables
	case results.RepairElement, results.RepairInChurn, results.RepairBesideNeighbour, results.FlushNoticed,
		results.ReloadMemory, results.ListenedStartMemory:
		return proxy == results.SluiceNFTables
	default:
		return true
	}
}

func plausible(f results.Figure) bool {
	switch f.Metric {
	case results.FailedProbes, results.TakeoverFailed, results.RollStale:
		return f.Value == 0
	case results.RollSpreadAfter:
		return f.Value > 0.95 && f.Value < 1.05
	case results.APIStartRequests, results.APIRestartRequests:
		return f.Value >= 2 // Services and slices.
	case results.KernelMemory, results.Remove, results.ChurnRemove, results.ConntrackRemove, results.LockShare,
		results.ReloadMemory, results.ListenedStartMemory,
		results.IdleCPU, results.NeighbourCPU, results.APIRestRequests, results.APIRestBytes:
		return f.Value >= 0 // These can be over before anything is seen.
	default:
		return f.Value > 0
	}
}

func TestProxiesThatDoNotWork(t *testing.T) {
	script := func(name, body string) string {
		path := filepath.Join(t.TempDir(), name)
		if err := os.WriteFile(path, []byte("#!/bin/sh\n[ $1 = --version ] && exit\n"+body), 0o700); err != nil {
			t.Fatal(err)
		}
		return name + "=nft:" + path
	}

	set, err := scale(t, "--profiles=5x0", "--measure=start,change", "--give-up=3s",
		"--proxies="+script("crashes", "echo out of luck; exit 1")+","+script("stalls", "sleep 600"))
	if err == nil || !strings.Contains(err.Error(), "crashes: the proxy exited:\nout of luck") ||
		strings.Contains(err.Error(), "stalls") {
		t.Errorf("got the error %v, want one about the crash alone", err)
	}
	if len(set.Figures) != 1 || set.Figures[0].Proxy != "stalls" || set.Figures[0].String() != "gave up after 3.0 s" {
		t.Errorf("got the figures %+v, want only that the start of stalls was given up", set.Figures)
	}
}

func TestBadOptionsAreNamed(t *testing.T) {
	for arg, want := range map[string]string{
		"--measure=speed":             `no measurement is called "speed"`,
		"--profiles=big":              `profile "big"`,
		"--proxies=ipvs":              `proxy "ipvs"`,
		"--proxies=a=nft:/no/such":    "proxy a:",
		"--proxies=a=nft:sh,a=nft:sh": "named twice",
		"--samples=0":                 "at least 1",
		"--give-up=0":                 "above zero",
		"--churn-rate=1":              "long and fast enough",
	} {
		if set, err := scale(t, arg); err == nil || !strings.Contains(err.Error(), want) || len(set.Runs) > 0 {
			t.Errorf("%s: got %v and %d runs, want an error with %q and none", arg, err, len(set.Runs), want)
		}
	}
}
