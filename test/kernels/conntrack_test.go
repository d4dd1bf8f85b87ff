//go:build kernels

package kernels

import (
	"os"
	"strings"
	"testing"

	"github.com/sluice/sluice/test/lab"
)

// On a node that has just booted, conntrack's sysctls do not exist until
// something loads the module. This must be the guest's first test, which the
// file's name sees to.
func TestSysctlsAreSetBeforeAnythingLoadedConntrack(t *testing.T) {
	if os.Getenv("SLUICE_TEST_LINUX") == "" {
		t.Fatal("this test unloads a module, so it runs only in a guest: use hack/guest.sh")
	}
	const flag = "--conntrack-tcp-be-liberal"
	w := newWorld(t, planes[0])
	expectLoadedBy := func(start func()) {
		if _, err := os.Stat("/sys/module/nf_conntrack"); err == nil {
			t.Fatal("conntrack is loaded already")
		}
		start()
		if got, err := w.a.ReadProc("sys/net/netfilter/nf_conntrack_tcp_be_liberal"); got != "1" {
			t.Fatalf("nf_conntrack_tcp_be_liberal is %q (%v), want 1", got, err)
		}
	}

	expectLoadedBy(func() { w.run(sluice, "--init-only", flag, "--conntrack-max-per-core=0") })
	w.run("modprobe", "-r", "nf_conntrack_netlink", "nf_conntrack")
	expectLoadedBy(func() { w.start(flag) })
	for _, family := range lab.Families {
		rules := w.run(w.backend.Tool(family, "-save"), "-t", "filter")
		if !strings.Contains(rules, "KUBE-FORWARD") || strings.Contains(rules, "INVALID") {
			t.Errorf("want KUBE-FORWARD to leave invalid %s packets alone:\n%s", family, rules)
		}
	}
}
