package doctor

import (
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"testing"

	"github.com/prometheus/procfs"
	"github.com/vishvananda/netlink"
	corev1 "k8s.io/api/core/v1"

	"github.com/sluice/sluice/test/lab"
)

func TestForwarding(t *testing.T) {
	setSysctl(t, "net.ipv4.ip_forward", "0")
	setSysctl(t, "net.ipv6.conf.all.forwarding", "0")
	outcome := examine(t, "forwarding")
	expect(t, outcome, Fail, "Forwarding is off: net.ipv4.ip_forward.")
	applyFix(t, outcome)
	expect(t, examine(t, "forwarding"), Pass, "forwards IPv4.")

	// IPv6 counts from the first Service that has it.
	createService(t, lab.Service("default", "dual", corev1.ServiceTypeClusterIP, lab.TCP))
	outcome = examine(t, "forwarding")
	expect(t, outcome, Fail, "Forwarding is off: net.ipv6.conf.all.forwarding.")
	applyFix(t, outcome)
	expect(t, examine(t, "forwarding"), Pass, "IPv4 and IPv6")
}

// fakeProc stands in for /proc where a setting is the whole machine's.
func fakeProc(t *testing.T, dir string) func(*exam) {
	proc, err := procfs.NewFS(dir)
	must(t, err)
	return func(e *exam) { e.proc = proc }
}

func TestBridge(t *testing.T) {
	const sysctl = "net.bridge.bridge-nf-call-iptables"
	// Without br_netfilter the sysctl does not exist, which is the same fault.
	if _, err := os.Stat("/proc/sys/net/bridge"); err == nil {
		setSysctl(t, sysctl, "0")
	}
	change(t, "ip link add br0 type bridge; ip address add 10.244.0.1/24 dev br0", "ip link delete br0")
	expect(t, examine(t, "bridge-netfilter"), Pass, "No container")

	change(t, "ip link add pod0 master br0 type veth peer name pod1", "ip link delete pod0")
	outcome := examine(t, "bridge-netfilter")
	expect(t, outcome, Warn, "sysctl -w "+sysctl+"=1")
	expectDetails(t, outcome, "bridge br0")
	expect(t, examine(t, "bridge-netfilter", fakeProc(t, t.TempDir())), Warn, "modprobe br_netfilter")

	byName := func(e *exam) { e.podBridge = "br0" }
	byCIDR := func(e *exam) { e.clusterCIDRs = []netip.Prefix{netip.MustParsePrefix("10.244.0.0/16")} }
	expect(t, examine(t, "bridge-netfilter", byName), Fail, "br0, which carries pods")
	expect(t, examine(t, "bridge-netfilter", byCIDR), Fail, "br0, which carries pods")

	// A test may not load the module, so the healthy case has a tree of its own.
	loaded := t.TempDir()
	writeFile(t, filepath.Join(loaded, "sys/net/bridge/bridge-nf-call-iptables"), "1\n")
	expect(t, examine(t, "bridge-netfilter", byName, fakeProc(t, loaded)), Pass, "passes through iptables")
}

func TestConntrackFill(t *testing.T) {
	const rule = " OUTPUT -p udp -m conntrack --ctstate NEW -j ACCEPT"
	change(t, "iptables-nft -A"+rule, "iptables-nft -D"+rule)
	expect(t, examine(t, "conntrack-fill"), Pass, "% full")

	// The flows and their count are real; only the limit, which is global, is not.
	const flows = 2000
	socket, err := net.ListenUDP("udp4", nil)
	must(t, err)
	defer socket.Close()
	t.Cleanup(func() { must(t, netlink.ConntrackTableFlush(netlink.ConntrackTable)) })
	for i := range flows {
		_, err := socket.WriteToUDP([]byte{0}, &net.UDPAddr{IP: net.IPv4(127, 0, 0, 2), Port: 10000 + i})
		must(t, err)
	}
	dir := t.TempDir()
	expect(t, examine(t, "conntrack-fill", fakeProc(t, dir)), Pass, "not loaded")
	limit := writeFile(t, filepath.Join(dir, "sys/net/netfilter/nf_conntrack_max"), "")
	must(t, os.Symlink("/proc/sys/net/netfilter/nf_conntrack_count",
		filepath.Join(filepath.Dir(limit), "nf_conntrack_count")))
	expect(t, examine(t, "conntrack-fill", fakeProc(t, dir)), CouldNotCheck, "nf_conntrack_max is empty")
	for size, want := range map[int]Result{0: Pass, 4000: Pass, 2600: Warn, 2100: Fail} {
		writeFile(t, limit, fmt.Sprintln(size))
		outcome := examine(t, "conntrack-fill", fakeProc(t, dir))
		expect(t, outcome, want)
		if want != Pass {
			expect(t, outcome, want, fmt.Sprintf("of %d)", size), fmt.Sprint("nf_conntrack_max=", 2*size))
		}
	}
}
