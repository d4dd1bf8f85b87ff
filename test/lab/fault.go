package lab

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// Faults of a pod, as rules for Filter.
const (
	// Silence is what the pods of a dead node do.
	Silence = "drop"
	// Refusal is what TargetPort does once its process has gone, for TCP alone.
	Refusal = "tcp dport 8080 tcp flags syn reject with tcp reset"
	// Unreachability is the answer of a router that cannot find the pod.
	Unreachability = "meta l4proto { tcp, udp } reject with icmpx type host-unreachable"
)

// Filter replaces the nft rules that meet the packets which arrive in a namespace, for it or to be forwarded.
func (ns *Namespace) Filter(rules ...string) error {
	const table = "table inet lab-fault"
	script := table + "\ndelete " + table + "\n" + table + " {\n"
	for _, hook := range []string{"input", "forward"} {
		script += fmt.Sprintf("chain %s {\ntype filter hook %[1]s priority -5\n%s\n}\n",
			hook, strings.Join(rules, "\n"))
	}
	cmd := exec.Command("nft", "-f", "-")
	cmd.Stdin = strings.NewReader(script + "}\n")
	_, err := ns.Output(cmd)
	// Or most of the ICMP errors would be left out.
	return cmp.Or(err, ns.Sysctl("net/ipv4/icmp_ratemask=0", "net/ipv6/icmp/ratemask=\n"))
}

// DelayPods makes all that the node's pods send arrive so much later, until the cluster is closed.
// It passes the packets through a tunnel device, since not every kernel has netem.
func (n *Node) DelayPods(delay time.Duration) error {
	const table = 100
	tun := &netlink.Tuntap{
		LinkAttrs: linkAttrs("slow0"), Mode: netlink.TUNTAP_MODE_TUN, Flags: netlink.TUNTAP_NO_PI, Queues: 1,
	}
	err := n.Do(func() error { return netlink.LinkAdd(tun) })
	if err != nil {
		return err
	}
	n.cluster.OnClose(func() { _ = tun.Fds[0].Close() }) // Nothing is buffered.
	go echoLater(tun.Fds[0], delay)
	errs := []error{
		n.linkUp(tun.Name), n.Sysctl("net/ipv4/conf/all/rp_filter=0", "net/ipv4/conf/slow0/rp_filter=0"),
	}
	for family, number := range map[Family]int{IPv4: unix.AF_INET, IPv6: unix.AF_INET6} {
		rule := netlink.NewRule()
		rule.Family, rule.IifName, rule.Table = number, PodBridge, table
		route := &netlink.Route{LinkIndex: tun.Index, Dst: ipNet(everything(n.IPs[family])), Table: table}
		errs = append(errs, n.Netlink.RouteAdd(route), n.Netlink.RuleAdd(rule))
	}
	return errors.Join(errs...)
}

func echoLater(device *os.File, delay time.Duration) {
	for {
		packet := make([]byte, 2048)
		n, err := device.Read(packet)
		if err != nil {
			return
		}
		time.AfterFunc(delay, func() { _, _ = device.Write(packet[:n]) }) // A failure shows as a loss.
	}
}
