package doctor

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"

	"github.com/sluice/sluice/pkg/ipfamily"
)

// The share of the conntrack table, in percent, from which its fill is reported.
const (
	conntrackWarnPercent = 75
	conntrackFailPercent = 90
)

// familySysctls are the switches that one IP family's traffic depends on.
type familySysctls struct {
	name               ipfamily.Family
	forwarding, bridge string
}

var (
	ipv4Sysctls = familySysctls{ipfamily.IPv4, "net.ipv4.ip_forward", "net.bridge.bridge-nf-call-iptables"}
	ipv6Sysctls = familySysctls{ipfamily.IPv6, "net.ipv6.conf.all.forwarding", "net.bridge.bridge-nf-call-ip6tables"}
)

// familiesInUse goes by the cluster's Services and the pod CIDRs. With neither
// at hand it takes IPv4, so that the kernel's checks need no API server.
func (e *exam) familiesInUse() []familySysctls {
	var v4, v6 bool
	for _, cidr := range e.clusterCIDRs {
		v4, v6 = v4 || cidr.Addr().Is4(), v6 || cidr.Addr().Is6()
	}
	if services, err := e.services(); err == nil {
		for _, s := range services {
			v4, v6 = v4 || s.ipv4, v6 || s.ipv6
		}
	}
	switch {
	case v4 && v6:
		return []familySysctls{ipv4Sysctls, ipv6Sysctls}
	case v6:
		return []familySysctls{ipv6Sysctls}
	}
	return []familySysctls{ipv4Sysctls}
}

// sysctl reads the first number of a sysctl.
func (e *exam) sysctl(name string) (int, error) {
	values, err := e.proc.SysctlInts(name)
	if err != nil {
		return 0, err
	}
	if len(values) == 0 {
		return 0, fmt.Errorf("sysctl %s is empty", name)
	}
	return values[0], nil
}

// switchedOff returns those of the sysctls that are 0 or do not exist.
func (e *exam) switchedOff(names []string) ([]string, error) {
	var off []string
	for _, name := range names {
		value, err := e.sysctl(name)
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return nil, err
		}
		if value == 0 {
			off = append(off, name)
		}
	}
	return off, nil
}

func switchOn(names []string) string {
	return "sysctl -w " + strings.Join(names, "=1 ") + "=1"
}

func checkForwarding(_ context.Context, e *exam) (Outcome, error) {
	var names, families []string
	for _, f := range e.familiesInUse() {
		names, families = append(names, f.forwarding), append(families, string(f.name))
	}
	off, err := e.switchedOff(names)
	if len(off) == 0 {
		return pass("The node forwards %s.", strings.Join(families, " and ")), err
	}
	return Outcome{
		Result:      Fail,
		Finding:     fmt.Sprintf("Forwarding is off: %s.", strings.Join(off, ", ")),
		Consequence: "The node drops what pods and outside clients send to a Service; only its own connections work.",
		Fix:         fmt.Sprintf("Run `%s`, and keep it in /etc/sysctl.d.", switchOn(off)),
	}, nil
}

func checkBridge(_ context.Context, e *exam) (Outcome, error) {
	bridges, err := containerBridges()
	if len(bridges) == 0 {
		return pass("No container is attached to a bridge."), err
	}
	var names []string
	for _, f := range e.familiesInUse() {
		names = append(names, f.bridge)
	}
	off, err := e.switchedOff(names)
	if len(off) == 0 {
		return pass("Bridged traffic passes through iptables."), err
	}
	outcome := Outcome{
		Result:  Warn, // The bridge may be another runtime's, such as docker0.
		Finding: fmt.Sprintf("Bridged traffic bypasses iptables: %s is off or absent.", strings.Join(off, ", ")),
		Consequence: "A pod's connection to a Service hangs when the chosen endpoint is on the same bridge, " +
			"because the reply is not translated back.",
		Fix: fmt.Sprintf("Run `modprobe br_netfilter && %s`, "+
			"and keep both in /etc/modules-load.d and /etc/sysctl.d.", switchOn(off)),
	}
	for _, bridge := range bridges {
		detail := "bridge " + bridge.Attrs().Name
		if e.carriesPods(bridge) {
			outcome.Result, detail = Fail, detail+", which carries pods"
		}
		outcome.Details = append(outcome.Details, detail)
	}
	return outcome, nil
}

// containerBridges returns the bridges that have a veth port.
func containerBridges() ([]netlink.Link, error) {
	links, err := netlink.LinkList()
	if err != nil {
		return nil, fmt.Errorf("list interfaces: %w", err)
	}
	hasVeth := map[int]bool{}
	for _, link := range links {
		if link.Type() == "veth" {
			hasVeth[link.Attrs().MasterIndex] = true
		}
	}
	return slices.DeleteFunc(links, func(link netlink.Link) bool {
		return link.Type() != "bridge" || !hasVeth[link.Attrs().Index]
	}), nil
}

// carriesPods reports whether the settings show the bridge to be the pods'.
func (e *exam) carriesPods(bridge netlink.Link) bool {
	if bridge.Attrs().Name == e.podBridge {
		return true
	}
	addrs, _ := netlink.AddrList(bridge, netlink.FAMILY_ALL) // Without them the finding stays a warning.
	return slices.ContainsFunc(addrs, func(a netlink.Addr) bool {
		ip, _ := netip.AddrFromSlice(a.IP)
		return slices.ContainsFunc(e.clusterCIDRs, func(cidr netip.Prefix) bool { return cidr.Contains(ip.Unmap()) })
	})
}

func checkConntrack(_ context.Context, e *exam) (Outcome, error) {
	used, err := e.sysctl("net.netfilter.nf_conntrack_count")
	if errors.Is(err, fs.ErrNotExist) {
		return pass("Connection tracking is not loaded yet, so its table is empty."), nil
	}
	if err != nil {
		return Outcome{}, err
	}
	limit, err := e.sysctl("net.netfilter.nf_conntrack_max")
	if err != nil {
		return Outcome{}, err
	}
	if limit == 0 {
		return pass("The conntrack table holds %d entries and has no limit.", used), nil
	}
	percent := used * 100 / limit
	outcome := pass("The conntrack table is %d%% full (%d of %d).", percent, used, limit)
	if percent < conntrackWarnPercent {
		return outcome, nil
	}
	outcome.Result = Warn
	if percent >= conntrackFailPercent {
		outcome.Result = Fail
	}
	outcome.Consequence = "Once it is full the kernel drops new connections, to Services and to everything else."
	outcome.Fix = fmt.Sprintf("Run `sysctl -w net.netfilter.nf_conntrack_max=%d`, "+
		"and raise conntrack.min in the proxy's configuration to keep it. "+
		"`conntrack -L` shows whose flows fill the table.", 2*limit)
	return outcome, nil
}
