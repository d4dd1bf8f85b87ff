package ipvs

import (
	"cmp"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"github.com/sluice/sluice/internal/host/ipset"
	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/plan"
	"github.com/sluice/sluice/pkg/ipfamily"
)

// frontendSets are kube-proxy's ipsets of frontends that can have one of the
// node's addresses. Those of bare ports have their protocol here.
var frontendSets = map[string]model.Protocol{
	"NODE-PORT-TCP": model.TCP, "NODE-PORT-UDP": model.UDP, "NODE-PORT-SCTP-HASH": 0,
	"CLUSTER-IP": 0, "EXTERNAL-IP": 0, "EXTERNAL-IP-LOCAL": 0, "LOAD-BALANCER": 0,
}

// otherSets are the rest of kube-proxy's.
var otherSets = strings.Fields(`HEALTH-CHECK-NODE-PORT IPVS-IPS LOOP-BACK
	LOAD-BALANCER-FW LOAD-BALANCER-LOCAL LOAD-BALANCER-SOURCE-CIDR LOAD-BALANCER-SOURCE-IP
	NODE-PORT-LOCAL-TCP NODE-PORT-LOCAL-UDP NODE-PORT-LOCAL-SCTP-HASH`)

func setName(family ipfamily.Family, set string) string {
	const maxLength = 31
	name := "KUBE-" + set
	if family == ipfamily.IPv6 {
		name = "KUBE-6-" + set
	}
	return name[:min(len(name), maxLength)]
}

// listedFrontends returns those that kube-proxy served when it last ran.
func listedFrontends(family ipfamily.Family) (map[plan.Frontend]bool, error) {
	listed := map[plan.Frontend]bool{}
	for set, protocol := range frontendSets {
		members, err := ipset.Members(setName(family, set))
		if err != nil {
			return nil, err
		}
		for _, m := range members {
			f := plan.Frontend{Addr: m.Addr, Port: m.Port, Protocol: cmp.Or(model.Protocol(m.Protocol), protocol)}
			listed[f] = true
		}
	}
	return listed, nil
}

// AllowedSources returns the frontends that kube-proxy restricts, with the
// sources that may connect to each.
func AllowedSources(family ipfamily.Family) (map[plan.Frontend][]netip.Prefix, error) {
	allowed := map[plan.Frontend][]netip.Prefix{}
	// The first set has the frontends, and the others add a source to each.
	for i, set := range []string{"LOAD-BALANCER-FW", "LOAD-BALANCER-SOURCE-CIDR", "LOAD-BALANCER-SOURCE-IP"} {
		members, err := ipset.Members(setName(family, set))
		if err != nil {
			return nil, err
		}
		for _, m := range members {
			f := plan.Frontend{Addr: m.Addr, Port: m.Port, Protocol: model.Protocol(m.Protocol)}
			if _, restricted := allowed[f]; i == 0 {
				allowed[f] = nil
			} else if restricted {
				allowed[f] = append(allowed[f], m.Second)
			}
		}
	}
	return allowed, nil
}

// destroySets destroys kube-proxy's.
func destroySets() error {
	names := map[string]bool{}
	for _, family := range ipfamily.All() {
		for _, set := range slices.AppendSeq(slices.Clone(otherSets), maps.Keys(frontendSets)) {
			names[setName(family, set)] = true
		}
	}
	return ipset.Destroy(func(name string) bool { return names[name] })
}
