//go:build kernels

package e2e

import (
	"slices"
	"syscall"
	"testing"

	"github.com/sluice/sluice/internal/ask/compare"
	"github.com/sluice/sluice/test/lab"
)

func TestGuestCompareWithIPVS(t *testing.T) {
	w := newIPVSWorld(t)
	w.service("local", ready(w.a1, w.b1), asNodePort, externalLocal)
	w.service("elsewhere", ready(w.b1), asNodePort, externalLocal, internalLocal)
	w.settle()

	agreed := decode[compare.Report](w.world, w.runSluice(0, "compare", "-o", "json", "--settle=1m"))
	// In each family, web has 8, the other three have 4 each, and the sentinel 1.
	if agreed.Rules != "IPVS" || agreed.Services != 5 || agreed.Frontends != 42 {
		t.Errorf("got %+v, want 5 Services and 42 frontends in IPVS", agreed)
	}

	w.proxies[w.a].Signal(syscall.SIGSTOP)
	defer w.proxies[w.a].Signal(syscall.SIGCONT)
	w.setEndpoints(w.web, w.a1.Endpoint, w.b2.Endpoint)
	w.expectPhrases(w.runSluice(1, "compare", "--settle=0"),
		"only here: "+w.b1.IPs.Port(lab.IPv4, lab.TargetPort).String())

	stale := decode[compare.Report](w.world, w.runSluice(1, "compare", "-o", "json", "--settle=0"))
	for _, to := range []target{clusterIP(w.web), external, balancer} {
		if !slices.ContainsFunc(stale.Differences,
			func(d compare.Difference) bool { return d.Frontend == frontendOf(to) }) {
			t.Errorf("no difference at %s in %+v", frontendOf(to), stale.Differences)
		}
	}
	for _, d := range stale.Differences {
		if d.Service != w.namespace+"/web" {
			t.Errorf("only web has changed, but got %+v", d)
		}
	}
}

func TestGuestCompareNamesWhatOnlyIPVSHas(t *testing.T) {
	binary, err := upstreamBinary()
	if err != nil {
		t.Fatal(err)
	}
	w := newWorld(t, binary, lab.NFT)
	_, err = w.a.Run("modprobe", "-a", "ip_vs", "ip_vs_lblc", "dummy")
	w.must(err)
	w.service("web", ready(w.b1))
	w.iptables("-A", "FORWARD", "-p", "tcp", "-j", "DROP")
	w.start("--proxy-mode=ipvs", "--ipvs-scheduler=lblc", "--ipvs-udp-timeout=1m")
	w.expectPhrases(w.runSluice(1, "compare", "--settle=1m"),
		"3 major deliberate differences", "ipvs.scheduler is lblc", "ipvs.udpTimeout is 1m0s",
		"-A FORWARD -p tcp -j DROP")
}
