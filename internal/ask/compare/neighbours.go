package compare

import (
	"context"
	"errors"
	"fmt"
	"os/exec"
	"regexp"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/sluice/sluice/internal/dataplane/iptables/rules"
	"github.com/sluice/sluice/internal/host"
	"github.com/sluice/sluice/internal/host/nfnetlink"
	"github.com/sluice/sluice/internal/plan"
	"github.com/sluice/sluice/pkg/ipfamily"
	"github.com/sluice/sluice/pkg/iptrestore"
)

// neighbours searches other programs' rules for those that may act on Service
// traffic. It errs towards naming a rule: a match that it does not know counts as met.
type neighbours struct {
	// backend has kube-proxy's iptables rules. It is empty in the nftables mode.
	backend iptrestore.Backend
	// traffic has the families that have Services.
	traffic map[ipfamily.Family]traffic
	// pastProxy is the traffic that goes on through nat, past kube-proxy's rules.
	pastProxy map[ipfamily.Family]traffic
}

func newNeighbours(backend iptrestore.Backend, plans []*plan.Plan) *neighbours {
	n := &neighbours{backend: backend, traffic: map[ipfamily.Family]traffic{}}
	n.pastProxy = map[ipfamily.Family]traffic{}
	for _, p := range plans {
		if t := trafficOf(p); len(t) > 0 {
			n.traffic[p.Node.Family] = t
		}
		if p.Node.RollsBackToIPVS { // IPVS takes a NodePort's packets only in INPUT.
			n.pastProxy[p.Node.Family] = nodePortTraffic(p)
		}
	}
	return n
}

// A search is a kind of rule to look for.
type search struct {
	// table is that of iptables, and hooks are its built-in chains to start from.
	table string
	hooks []string
	// policies says that a policy of DROP counts too.
	policies bool
	// target matches the end of such a rule in iptables, and expression tells one in nftables.
	target     *regexp.Regexp
	expression func(name string, data nfnetlink.Attrs) bool
}

var (
	dropping = search{
		table: rules.Filter, hooks: []string{"INPUT", "FORWARD", "OUTPUT"}, policies: true,
		target: regexp.MustCompile(`^(DROP|REJECT|NFQUEUE)\b`),
		expression: func(name string, data nfnetlink.Attrs) bool {
			return name == "reject" || name == "queue" || isVerdict(name, data, nfDrop)
		},
	}
	untracking = search{
		table: "raw", hooks: []string{"PREROUTING", "OUTPUT"},
		target:     regexp.MustCompile(`^(NOTRACK|CT --notrack)\b`),
		expression: func(name string, _ nfnetlink.Attrs) bool { return name == "notrack" },
	}
	translating = search{
		table: rules.NAT, hooks: []string{"PREROUTING", "OUTPUT"},
		target: regexp.MustCompile(`^(DNAT|REDIRECT|NETMAP|MARK|CONNMARK)\b`),
		expression: func(name string, data nfnetlink.Attrs) bool {
			return name == "nat" || name == "redir" ||
				name == "meta" && data.Get(unix.NFTA_META_SREG) != nil ||
				name == "ct" && data.Get(unix.NFTA_CT_SREG) != nil
		},
	}
)

// proxysChain matches the chains of kube-proxy, and the one that it shares with the
// kubelet. Other programs' names start with KUBE- too.
var proxysChain = regexp.MustCompile(`^KUBE-((SVC|SVL|SEP|EXT|FW|IPVS)-.*|SERVICES|EXTERNAL-SERVICES|NODEPORTS|` +
	`NODE-PORT|FORWARD|FIREWALL|PROXY-FIREWALL|SOURCE-RANGES-FIREWALL|LOAD-BALANCER|POSTROUTING|MARK-MASQ)$`)

// eachBackend visits the iptables backends whose programs are installed.
func eachBackend(ctx context.Context, family ipfamily.Family, visit func(*iptrestore.Kernel) error) error {
	for _, backend := range host.Backends {
		kernel, err := iptrestore.Open(ctx, backend, family)
		if err == nil {
			err = visit(kernel)
		}
		if err != nil && !errors.Is(err, exec.ErrNotFound) && !errors.Is(err, iptrestore.ErrUnsupported) {
			return fmt.Errorf("iptables-%s: %w", backend, err)
		}
	}
	return nil
}

// find describes the first rule that it finds from each built-in or base chain.
func (n *neighbours) find(ctx context.Context, s search) (found []string, _ error) {
	for family, t := range n.traffic {
		var inNFT map[string][]string
		err := eachBackend(ctx, family, func(kernel *iptrestore.Kernel) error {
			table, err := readForeign(ctx, kernel, s)
			if kernel.Backend() == iptrestore.NFT {
				inNFT = table.chains
			}
			if kernel.Backend() == n.backend {
				table.passForward()
			}
			for _, hook := range s.hooks {
				if cause := table.first(s, t, n.pastProxy[family], hook); cause != "" {
					found = append(found,
						fmt.Sprintf("%s, iptables-%s: -t %s %s", family, kernel.Backend(), s.table, cause))
				}
			}
			return err
		})
		if err != nil {
			return nil, err
		}
		native, err := findNative(family, s, inNFT)
		if err != nil {
			return nil, err
		}
		found = append(found, native...)
	}
	return found, nil
}

// leftovers describes the Service rules in an iptables backend that kube-proxy does not use.
func (n *neighbours) leftovers(ctx context.Context) (found []string, _ error) {
	for family := range n.traffic {
		err := eachBackend(ctx, family, func(kernel *iptrestore.Kernel) error {
			if kernel.Backend() == n.backend {
				return nil
			}
			names, err := kernel.Chains(ctx, rules.NAT)
			isCluster := func(name string) bool { return strings.HasPrefix(name, rules.ClusterPrefix) }
			if slices.ContainsFunc(names, isCluster) {
				found = append(found, fmt.Sprintf("%s, iptables-%s: chains of Services", family, kernel.Backend()))
			}
			return err
		})
		if err != nil {
			return nil, err
		}
	}
	return found, nil
}

// foreignTable is an iptables table without kube-proxy's chains.
type foreignTable struct {
	chains   map[string][]string
	policies map[string]string
}

func readForeign(ctx context.Context, kernel *iptrestore.Kernel, s search) (t foreignTable, err error) {
	names, err := kernel.Chains(ctx, s.table)
	if err != nil || len(names) == 0 {
		return t, err
	}
	t.chains, err = kernel.Rules(ctx, s.table, slices.DeleteFunc(names, proxysChain.MatchString)...)
	if err == nil && s.policies {
		t.policies, err = kernel.Policies(ctx, s.table, s.hooks...)
	}
	return t, err
}

// passForward takes out what Sluice gets Service traffic past in the ipvs mode: the
// policy of FORWARD, and a rule of that chain which stops everything.
func (t foreignTable) passForward() {
	delete(t.policies, "FORWARD")
	end := slices.IndexFunc(t.chains["FORWARD"], func(text string) bool {
		r := parseForeign(text, conditions{})
		return r.matches == "" && (r.target == "DROP" || strings.HasPrefix(r.target, "REJECT "))
	})
	if end >= 0 {
		t.chains["FORWARD"] = t.chains["FORWARD"][:end]
	}
}

// first returns the first rule that traffic may meet from a built-in chain, as iptables -S prints it, or "".
func (t foreignTable) first(s search, all, pastProxy traffic, hook string) string {
	type visit struct {
		chain string
		conditions
	}
	visited := map[visit]bool{}
	// walk also reports whether a rule has taken all the traffic.
	var walk func(visit) (found string, ended bool)
	walk = func(v visit) (string, bool) {
		if visited[v] {
			return "", false
		}
		visited[v] = true
		for _, text := range t.chains[v.chain] {
			r := parseForeign(text, v.conditions)
			_, isChain := t.chains[r.target]
			switch {
			case !r.matchesNew:
			case s.target.MatchString(r.target) && all.meets(r.conditions):
				return fmt.Sprintf("-A %s %s", v.chain, text), true
			case isChain:
				if found, _ := walk(visit{r.target, r.conditions}); found != "" {
					return found, true
				}
			case r.target == rules.Services && s.table == rules.NAT:
				all = pastProxy
			case (r.target == "ACCEPT" || r.target == "RETURN") && r.matches == "",
				r.target == "ACCEPT" && r.matches == "-m conntrack --ctstate DNAT" && hook == "FORWARD":
				return "", r.target == "ACCEPT"
			}
		}
		return "", false
	}
	found, ended := walk(visit{chain: hook})
	if !ended && t.policies[hook] == "DROP" {
		return "-P " + hook + " DROP"
	}
	return found
}
