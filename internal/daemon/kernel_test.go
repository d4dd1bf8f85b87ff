package daemon

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/sluice/sluice/internal/host/sysctl"
)

// onFreshNode returns a daemon whose tree has tcp_be_liberal only once it has
// loaded conntrack. The file then leads to the sysctl of the test's own namespace.
func onFreshNode(t *testing.T) *Daemon {
	d := newDaemon(t, manifests(t), "--conntrack-tcp-be-liberal", "--iptables-backend=nft")
	d.loadConntrack = func() error {
		link := filepath.Join(string(d.Kernel), "proc/sys", sysctl.TCPBeLiberal)
		return errors.Join(sysctl.LoadConntrack(), os.MkdirAll(filepath.Dir(link), 0o755),
			os.Symlink("/proc/sys/"+sysctl.TCPBeLiberal, link))
	}
	must(t, sysctl.LoadConntrack(), sysctl.Host.Set(sysctl.TCPBeLiberal, 0))
	t.Cleanup(func() { must(t, sysctl.Host.Set(sysctl.TCPBeLiberal, 0)) })
	return d
}

func TestBeLiberalOnANodeWithoutConntrackLoaded(t *testing.T) {
	start(t, onFreshNode(t))
	await(t, healthURL+"/readyz", 200)
	await(t, metricsURL+"/metrics", 200, `last_timestamp_seconds{ip_family="IPv4"} 1`,
		`last_timestamp_seconds{ip_family="IPv6"} 1`)
	for _, tool := range []string{"iptables-nft", "ip6tables-nft"} {
		rules, err := exec.Command(tool, "-S", "KUBE-FORWARD").CombinedOutput()
		if err != nil || strings.Contains(string(rules), "INVALID") || !strings.Contains(string(rules), "ESTABLISHED") {
			t.Errorf("%s: want forwarding rules that let invalid packets pass, got %v:\n%s", tool, err, rules)
		}
	}
}

func TestInitOnlyLoadsConntrack(t *testing.T) {
	onFreshNode(t).InitOnly(t.Context())
	if liberal, err := sysctl.Host.Get(sysctl.TCPBeLiberal); liberal != 1 {
		t.Errorf("tcp_be_liberal is %d (%v), want 1", liberal, err)
	}
}
