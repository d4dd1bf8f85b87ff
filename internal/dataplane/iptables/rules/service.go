package rules

import (
	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/plan"
)

const fromNode = "-m addrtype --src-type LOCAL "

// chainSet collects nat chains by name.
type chainSet map[string][]string

func (chains chainSet) addPort(o Options, v Version, index int) {
	r := v.base
	p, now := &r.Ports[index], &v.Current.Ports[index]
	suffix := hash(portID(r.Service.Name, p.ServicePort))
	pick := picker{Options: o, service: r.Service, scheduler: r.Scheduler, port: p, chains: chains}
	var clusterHead, localHead []string
	if r.InternalLocal(p) {
		localHead = clusterIPMasquerade(o, r)
	} else {
		clusterHead = clusterIPMasquerade(o, r)
	}
	if plan.UsesCluster(r, p) {
		pick.weights = p.ClusterWeights
		pick.render(ClusterPrefix+suffix, clusterHead, p.Cluster, now.Cluster)
	}
	if plan.UsesLocal(r, p) {
		pick.weights = p.LocalWeights
		pick.render(LocalPrefix+suffix, localHead, p.Local, now.Local)
	}
	if len(p.Cluster) > 0 && r.External(p) {
		chains[externalPrefix+suffix] = externalChain(o, r, p, suffix)
		if guarded(r) {
			chains[firewallPrefix+suffix] = firewallChain(o, r, suffix)
		}
	}
}

// clusterIPMasquerade marks traffic whose replies would not come back through
// this node. External frontends share the chain, hence the destination.
func clusterIPMasquerade(o Options, r *model.Resolved) (rules []string) {
	destination := "-d " + host(r.ClusterIP) + " "
	if o.MarksNode() {
		rules = []string{destination + fromNode + "-j " + markMasq}
	}
	switch fromPod, _ := o.podMatch(); {
	case o.MasqueradeAll:
		return []string{destination + "-j " + markMasq}
	case fromPod == "":
		return rules
	case o.Pods.Interface != "":
		return append(rules, destination+"! "+fromPod+"-j "+markMasq)
	default:
		return append(rules, "! "+fromPod+destination+"-j "+markMasq)
	}
}

func externalChain(o Options, r *model.Resolved, p *model.Port, suffix string) []string {
	toCluster := "-j " + ClusterPrefix + suffix
	if !r.Service.ExternalLocal {
		return []string{"-j " + markMasq, toCluster}
	}
	// Pods and the node are served as if they had gone out to the load
	// balancer, which would have found a node with endpoints.
	var rules []string
	if fromPod, ok := o.podMatch(); ok {
		rules = append(rules, fromPod+toCluster)
	}
	rules = append(rules, fromNode+"-j "+markMasq, fromNode+toCluster)
	if len(p.Local) > 0 {
		rules = append(rules, "-j "+LocalPrefix+suffix)
	}
	if o.SendsAllToCluster(len(p.Local)) {
		rules = append(rules, toCluster)
	}
	return rules
}

// guarded reports whether only some sources may use the load-balancer addresses.
func guarded(r *model.Resolved) bool { return len(r.LoadBalancerIPs) > 0 && r.RestrictsSources }

// firewallChain passes the allowed sources on. Others stay untranslated, and
// the filter table drops them.
func firewallChain(o Options, r *model.Resolved, suffix string) []string {
	toExternal := " -j " + externalPrefix + suffix
	var rules []string
	for _, allowed := range o.AllowedSources(r) {
		rules = append(rules, "-s "+allowed.String()+toExternal)
	}
	return rules
}
