package compare

import (
	"fmt"
	"net/netip"
	"slices"

	"github.com/sluice/sluice/internal/ask/explain"
	"github.com/sluice/sluice/internal/plan"
	"github.com/sluice/sluice/pkg/ipfamily"
	"github.com/sluice/sluice/pkg/report"
)

// strangers are outside clients, from the ranges that are kept for benchmarks.
var strangers = map[ipfamily.Family]netip.Addr{
	ipfamily.IPv4: netip.MustParseAddr("198.19.255.254"),
	ipfamily.IPv6: netip.MustParseAddr("2001:2::fffe"),
}

// trial is a connection, and what kube-proxy's rules do with it.
type trial struct {
	plan.Connection
	client string
	kernel Fate
}

// trials returns a connection for each kind of client that a frontend can tell
// apart, and for a NodePort one more to each of the node's other addresses.
func trials(p *plan.Plan, f plan.Frontend) (list []trial) {
	node, to := &p.Node, f.Addr
	if !to.IsValid() {
		to = mainAddress(node)
	}
	add := func(client string, to netip.Addr, from plan.Client) {
		list = append(list, trial{Connection: plan.Connection{Frontend: f, To: to, From: from}, client: client})
	}
	if pods := node.Pods; pods.CanTell() {
		pod := plan.Client{Addr: strangers[node.Family], Interface: pods.Interface}
		if pods.Interface == "" {
			pod.Addr = pods.Prefix.Addr()
		}
		add("a pod", to, pod)
	}
	add("this node", to, plan.Client{Addr: mainAddress(node), Node: true})
	add("outside", to, plan.Client{Addr: strangers[node.Family]})
	if claim, ok := p.Winner(f); ok && claim.Restricted() {
		for _, allowed := range claim.SourceRanges {
			add(allowed.Addr().String(), to, plan.Client{Addr: allowed.Addr(), Node: node.IsLocal(allowed.Addr())})
		}
	}
	for _, other := range node.Addresses {
		if !f.Addr.IsValid() && other != to {
			add("this node to "+other.String(), other, plan.Client{Addr: other, Node: true})
		}
	}
	return list
}

// mainAddress returns the node's own address, one with NodePorts if it can.
func mainAddress(node *plan.Node) netip.Addr {
	candidates := append([]netip.Addr{node.NodeIP}, node.Addresses...)
	for _, needsNodePorts := range []bool{true, false} {
		for _, addr := range candidates {
			if node.IsLocal(addr) && !addr.IsLoopback() && (!needsNodePorts || node.ServesNodePorts(addr)) {
				return addr
			}
		}
	}
	if node.Family == ipfamily.IPv6 {
		return netip.IPv6Loopback()
	}
	return netip.AddrFrom4([4]byte{127, 0, 0, 1})
}

// judge compares one frontend with each plan that it had during the run, the
// newest last: kube-proxy is always a little behind. If none agrees, it returns
// the differences from the newest.
func judge(rules kernelRules, mode string, plans []*plan.Plan, f plan.Frontend) (differences []Difference, err error) {
	newest := plans[len(plans)-1]
	list := trials(newest, f)
	for i := range list {
		list[i].kernel, err = rules.follow(list[i].Connection)
		if err != nil {
			return nil, fmt.Errorf("follow kube-proxy's rules for %v: %w", f, err)
		}
	}
	for _, p := range plans {
		differences = differ(p, mode, list)
		if len(differences) == 0 {
			return nil, nil
		}
	}
	for i := range differences {
		d := &differences[i]
		d.Family, d.Frontend, d.Changing = string(newest.Node.Family), f.String(), len(plans) > 1
		if claim, ok := newest.Winner(f); ok {
			d.Service, d.Kind = claim.Service.Name.String(), claim.Kind.String()
		}
	}
	return differences, nil
}

// differ groups the clients that meet the same difference.
func differ(p *plan.Plan, mode string, list []trial) (differences []Difference) {
	for _, t := range list {
		verdict := p.Verdict(t.Connection)
		planned := Fate{explain.Verdicts[verdict.Action], verdict.Endpoints}
		if planned.equal(t.kernel) || deliberate(p, mode, t, verdict) {
			continue
		}
		i := slices.IndexFunc(differences, func(d Difference) bool {
			return d.KubeProxy.equal(t.kernel) && d.Sluice.equal(planned)
		})
		if i < 0 {
			i, differences = len(differences), append(differences, Difference{KubeProxy: t.kernel, Sluice: planned})
		}
		differences[i].Clients = append(differences[i].Clients, t.client)
	}
	return differences
}

// deliberate reports whether a difference is one that every cluster of this mode
// has, and that the report lists among the Services affected.
func deliberate(p *plan.Plan, mode string, t trial, verdict plan.Verdict) bool {
	claim, _ := p.Winner(t.Frontend)
	switch {
	case verdict.Reason == plan.NoSuchFrontend:
		// That mode stops what goes to unused addresses and ports of the ServiceCIDRs, and so does Sluice in it.
		return mode == plan.ModeNFTables && t.Frontend.Addr.IsValid() && t.kernel.Verdict != report.Forwarded
	case verdict.Reason == plan.NotOnThisAddress:
		// kube-proxy's rules for an empty NodePort cover every address. The port is closed either way.
		return t.kernel.Verdict != report.Forwarded
	case verdict.Reason == plan.NoEndpoints && t.kernel.Verdict == report.NotAService:
		external := claim.Kind == plan.LoadBalancer || claim.Kind == plan.ExternalIP
		return mode == plan.ModeIPTables && t.From.Node && external
	case verdict.Reason == plan.NoEndpoints:
		return claim.Restricted() && t.kernel.Verdict == report.Dropped
	case mode != plan.ModeIPVS || !claim.LocalPolicy() || verdict.Reason == plan.SourceNotAllowed:
		return false
	case len(claim.Port.Local) > 0: // IPVS has one list of servers for all clients.
		return slices.Equal(t.kernel.Endpoints, claim.Port.Local)
	}
	return slices.Equal(t.kernel.Endpoints, claim.Port.Cluster) || t.kernel.Verdict == report.Rejected
}
