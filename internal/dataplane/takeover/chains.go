package takeover

import (
	"context"
	"errors"
	"slices"
	"strings"

	"github.com/sluice/sluice/internal/dataplane/iptables/rules"
	"github.com/sluice/sluice/internal/host"
	"github.com/sluice/sluice/pkg/ipfamily"
	"github.com/sluice/sluice/pkg/iptrestore"
)

// Chains that kube-proxy's iptables and ipvs modes both have.
const (
	markMasq      = "KUBE-MARK-MASQ"
	proxyFirewall = "KUBE-PROXY-FIREWALL"
	forward       = "KUBE-FORWARD"
)

// chainSet is chains by table, and the jumps into them.
type chainSet = iptrestore.Config

func filterJump(from, comment, to string) iptrestore.Jump {
	return iptrestore.Jump{
		From: iptrestore.Chain{Table: rules.Filter, Name: from},
		Rule: `-m comment --comment "` + comment + `" -j ` + to,
	}
}

// ipvsFirewallJumps differ from the iptables mode's: they are not only for new connections.
var ipvsFirewallJumps = []iptrestore.Jump{
	filterJump("INPUT", "kube-proxy firewall rules", proxyFirewall),
	filterJump("FORWARD", "kube-proxy firewall rules", proxyFirewall),
}

// ipvsChains are those that only the ipvs mode has. KUBE-IPVS-FILTER keeps the
// node's own ports closed on the addresses of Services, so it outlasts those.
func ipvsChains() chainSet {
	return chainSet{
		Owned: map[string][]string{
			rules.NAT:    {"KUBE-NODE-PORT", "KUBE-LOAD-BALANCER"},
			rules.Filter: {"KUBE-NODE-PORT", "KUBE-SOURCE-RANGES-FIREWALL", "KUBE-IPVS-FILTER", "KUBE-IPVS-OUT-FILTER"},
		},
		Jumps: []iptrestore.Jump{
			filterJump("INPUT", "kubernetes health check rules", "KUBE-NODE-PORT"),
			filterJump("INPUT", "kubernetes ipvs access filter", "KUBE-IPVS-FILTER"),
			filterJump("OUTPUT", "kubernetes ipvs access filter", "KUBE-IPVS-OUT-FILTER"),
		},
	}
}

// serviceChains steer new connections, for Sluice or for kube-proxy in either
// mode. KUBE-FIREWALL is not among them: it is the kubelet's too, and
// route_localnet still needs its guard.
func serviceChains() chainSet {
	var options rules.Options
	set := chainSet{Owned: rules.Owned(options)}
	set.Jumps = append(slices.Concat(rules.Jumps(options), ipvsFirewallJumps), rules.AcceptJump)
	set.Owned[rules.NAT] = append(set.Owned[rules.NAT], ipvsChains().Owned[rules.NAT]...)
	return set
}

func remove(ctx context.Context, kernel *iptrestore.Kernel, set chainSet) error {
	writer, err := iptrestore.NewWriter(kernel, set)
	if err != nil {
		return err
	}
	return writer.RemoveAll(ctx)
}

// inBackend calls visit, unless the node lacks the backend, which then has no rules.
func inBackend(
	ctx context.Context, backend iptrestore.Backend, family ipfamily.Family, visit func(*iptrestore.Kernel) error,
) error {
	kernel, err := iptrestore.Open(ctx, backend, family)
	if err == nil {
		err = visit(kernel)
	}
	if errors.Is(err, iptrestore.ErrUnsupported) {
		return nil
	}
	return err
}

func inEachBackend(ctx context.Context, family ipfamily.Family, visit func(*iptrestore.Kernel) error) error {
	var failures []error
	for _, backend := range host.Backends {
		failures = append(failures, inBackend(ctx, backend, family, visit))
	}
	return errors.Join(failures...)
}

// hasServiceChains also knows a removal that stopped halfway.
func hasServiceChains(ctx context.Context, kernel *iptrestore.Kernel) (bool, error) {
	for _, table := range []string{rules.NAT, rules.Filter} {
		names, err := kernel.Chains(ctx, table)
		isServices := func(name string) bool {
			return name == rules.Services || strings.HasPrefix(name, rules.ClusterPrefix)
		}
		if err != nil || slices.ContainsFunc(names, isServices) {
			return err == nil, err
		}
	}
	return false, nil
}

// withoutFirewall leaves out the chains of a rules.Firewall.
func withoutFirewall(c chainSet) chainSet {
	for table, kept := range rules.FirewallOwned() {
		c.Owned[table] = slices.DeleteFunc(c.Owned[table], func(name string) bool {
			return slices.Contains(kept, name)
		})
	}
	return c
}

// retireChains keeps KUBE-MARK-MASQ if another program jumps to it, as
// the CNI's portmap does. Every data plane masquerades what it marks.
func retireChains(ctx context.Context, kernel *iptrestore.Kernel, set chainSet) error {
	names, err := kernel.Chains(ctx, rules.NAT)
	if err != nil {
		return err
	}
	owned := func(name string) bool { return set.Owns(iptrestore.Chain{Table: rules.NAT, Name: name}) }
	foreign, err := kernel.Rules(ctx, rules.NAT, slices.DeleteFunc(names, owned)...)
	if err != nil {
		return err
	}
	for _, chain := range foreign {
		if slices.ContainsFunc(chain, func(rule string) bool { return strings.HasSuffix(rule, " "+markMasq) }) {
			set.Owned[rules.NAT] = slices.DeleteFunc(set.Owned[rules.NAT], func(name string) bool {
				return name == markMasq
			})
		}
	}
	return remove(ctx, kernel, set)
}

// exemptOpenConnections lets only new connections into KUBE-PROXY-FIREWALL. Once
// the iptables plane has filled it, it drops all that reaches a guarded
// load-balancer address untranslated, and so would cut what IPVS still carries.
func exemptOpenConnections(ctx context.Context, kernel *iptrestore.Kernel) error {
	if names, err := kernel.Chains(ctx, rules.Filter); err != nil || !slices.Contains(names, proxyFirewall) {
		return err
	}
	onlyNew := slices.DeleteFunc(rules.Jumps(rules.Options{}), func(j iptrestore.Jump) bool {
		return !strings.HasSuffix(j.Rule, " "+proxyFirewall)
	})
	writer, err := iptrestore.NewWriter(kernel,
		iptrestore.Config{Owned: map[string][]string{rules.Filter: nil}, Jumps: onlyNew})
	if err != nil {
		return err
	}
	if err := writer.Apply(ctx); err != nil {
		return err
	}
	return kernel.DeleteJumps(ipvsFirewallJumps...)
}
