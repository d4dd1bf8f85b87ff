package doctor

import (
	"context"
	"errors"
	"fmt"
	"os/exec"
	"regexp"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/sluice/sluice/internal/dataplane/iptables/rules"
	"github.com/sluice/sluice/internal/host/nfnetlink"
	"github.com/sluice/sluice/internal/plan"
	"github.com/sluice/sluice/pkg/ipfamily"
	"github.com/sluice/sluice/pkg/iptrestore"
)

// closedChain is a chain whose policy drops what the node forwards, or what comes to it.
type closedChain struct {
	// backend is that of iptables, or empty for a chain that only nft knows.
	backend     iptrestore.Backend
	table, name string
	forwards    bool
}

// checkFirewallPolicy looks for a policy of DROP that the proxy's rules do not get past.
func checkFirewallPolicy(ctx context.Context, e *exam) (Outcome, error) {
	outcome := pass("No policy of DROP stops forwarded Service traffic, or health checks.")
	for _, family := range e.familiesInUse() {
		inNFTables, nftErr := closedInNFTables(family.name)
		inLegacy, legacyErr := closedInLegacy(ctx, family.name)
		if err := errors.Join(nftErr, legacyErr); err != nil {
			return Outcome{}, err
		}
		for _, c := range slices.Concat(inNFTables, inLegacy) {
			result, err := e.judgePolicy(ctx, family.name, c)
			if err != nil {
				return Outcome{}, err
			}
			if result == Pass {
				continue
			}
			if outcome.Result != Fail {
				outcome.Result = result
			}
			outcome.Details = append(outcome.Details, c.describe(family.name))
		}
	}
	if outcome.Result != Pass {
		outcome.Finding = "A chain has the policy DROP, and the proxy has no rule in it."
		outcome.Consequence = "Unless the chain's own rules accept them, connections to NodePorts " +
			"and load balancers, and health checks, are lost. An accept in another table does not help."
		outcome.Fix = "Accept translated connections where the node forwards " +
			"(`iptables -A FORWARD -m conntrack --ctstate DNAT -j ACCEPT`, or `ct status dnat accept` in nft), " +
			"and the NodePort range in its input; or change the policy."
	}
	return outcome, nil
}

func (c closedChain) describe(family ipfamily.Family) string {
	if c.backend == "" {
		return fmt.Sprintf("chain %q of the nftables table %q (%s)", c.name, c.table, family)
	}
	return fmt.Sprintf("%s %s in iptables-%s (%s)", c.table, c.name, c.backend, family)
}

// acceptsTranslated is the rule that the check's fix adds.
var acceptsTranslated = regexp.MustCompile(`^-m conntrack --ctstate \S*DNAT\S* (-m comment --comment .* )?-j ACCEPT$`)

func (e *exam) judgePolicy(ctx context.Context, family ipfamily.Family, c closedChain) (Result, error) {
	services, _ := e.services() // Without them no health-check port is known.
	if !c.forwards && !slices.ContainsFunc(services, func(s service) bool { return s.healthChecked }) {
		return Pass, nil
	}
	usesIPTables := plan.BehaviorOf(e.mode).UsesIPTables
	switch {
	case c.backend == "" && usesIPTables:
		return Warn, nil // Such a firewall was in kube-proxy's way too, so it will have rules for that.
	case c.backend == "":
		return Fail, nil
	case e.mode == "":
		return Pass, nil // A proxy in the default mode would add its rules.
	}
	kernel, err := iptrestore.Open(ctx, c.backend, family)
	if errors.Is(err, exec.ErrNotFound) {
		return Fail, nil
	} else if err != nil {
		return "", err
	}
	chains, err := kernel.Rules(ctx, rules.Filter, c.name)
	if slices.ContainsFunc(chains[c.name], func(rule string) bool {
		return usesIPTables && proxysJump.MatchString(rule) || c.forwards && acceptsTranslated.MatchString(rule)
	}) {
		return Pass, err
	}
	return Fail, err
}

// proxysJump leads to the accept rules of Sluice, or of kube-proxy in its iptables or ipvs mode.
var proxysJump = regexp.MustCompile(`-j KUBE-(FORWARD|NODEPORTS|NODE-PORT)$`)

// closedInNFTables covers the nft backend of iptables too.
func closedInNFTables(family ipfamily.Family) (closed []closedChain, err error) {
	const drop = 0 // NF_DROP
	chains, err := nfnetlink.Chains()
	for _, chain := range chains {
		if chain.Get(unix.NFTA_CHAIN_POLICY) == nil || chain.Uint32(unix.NFTA_CHAIN_POLICY) != drop {
			continue
		}
		protocol, hook := chain.Protocol, chain.Get(unix.NFTA_CHAIN_HOOK).Uint32(unix.NFTA_HOOK_HOOKNUM)
		if protocol != nfnetlink.Protocol(family) && protocol != unix.NFPROTO_INET ||
			hook != unix.NF_INET_FORWARD && hook != unix.NF_INET_LOCAL_IN {
			continue
		}
		c := closedChain{
			table: chain.Name(unix.NFTA_CHAIN_TABLE), name: chain.Name(unix.NFTA_CHAIN_NAME),
			forwards: hook == unix.NF_INET_FORWARD,
		}
		if protocol != unix.NFPROTO_INET && c.table == rules.Filter && (c.name == "FORWARD" || c.name == "INPUT") {
			c.backend = iptrestore.NFT
		}
		closed = append(closed, c)
	}
	return closed, err
}

func closedInLegacy(ctx context.Context, family ipfamily.Family) (closed []closedChain, err error) {
	kernel, err := iptrestore.Open(ctx, iptrestore.Legacy, family)
	if errors.Is(err, exec.ErrNotFound) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	names := []string{"INPUT", "FORWARD"}
	policies, err := kernel.Policies(ctx, rules.Filter, names...)
	for _, name := range names {
		if policies[name] == "DROP" {
			closed = append(closed, closedChain{iptrestore.Legacy, rules.Filter, name, name == "FORWARD"})
		}
	}
	return closed, err
}
