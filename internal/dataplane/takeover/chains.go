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

// chainSet is chains by table, as in iptrestore.Config, and the jumps into them.
type chainSet struct {
	owned map[string][]string
	jumps []iptrestore.Jump
}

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
		owned: map[string][]string{
			rules.NAT:    {"KUBE-NODE-PORT", "KUBE-LOAD-BALANCER"},
			rules.Filter: {"KUBE-NODE-PORT", "KUBE-SOURCE-RANGES-FIREWALL", "KUBE-IPVS-FILTER", "KUBE-IPVS-OUT-FILTER"},
		},
		jumps: []iptrestore.Jump{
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
	set := chainSet{rules.Owned(options), slices.Concat(rules.Jumps(options), ipvsFirewallJumps)}
	set.jumps = append(set.jumps, rules.AcceptJump)
	set.owned[rules.NAT] = append(set.owned[rules.NAT], ipvsChains().owned[rules.NAT]...)
	return set
}

func (c chainSet) has(table, chain string) bool {
	return slices.ContainsFunc(c.owned[table], func(pattern string) bool {
		prefix, wild := strings.CutSuffix(pattern, "*")
		return chain == pattern || wild && strings.HasPrefix(chain, prefix)
	})
}

func (c chainSet) remove(ctx context.Context, kernel *iptrestore.Kernel) error {
	writer, err := iptrestore.NewWriter(kernel, iptrestore.Config{Owned: c.owned, Jumps: c.jumps})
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
func (c chainSet) withoutFirewall() chainSet {
	for table, kept := range rules.FirewallOwned() {
		c.owned[table] = slices.DeleteFunc(c.owned[table], func(name string) bool {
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
	foreign, err := kernel.Rules(ctx, rules.NAT,
		slices.DeleteFunc(names, func(name string) bool { return set.has(rules.NAT, name) })...)
	if err != nil {
		return err
	}
	for _, chain := range foreign {
		if slices.ContainsFunc(chain, func(rule string) bool { return strings.HasSuffix(rule, " "+markMasq) }) {
			set.owned[rules.NAT] = slices.DeleteFunc(set.owned[rules.NAT], func(name string) bool {
				return name == markMasq
			})
		}
	}
	return set.remove(ctx, kernel)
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
	return kernel.DeleteJumps(ctx, ipvsFirewallJumps...)
}
