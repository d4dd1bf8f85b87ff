package rules

import (
	"cmp"
	"maps"
	"math/bits"
	"net/netip"
	"time"

	"github.com/sluice/sluice/internal/host/ipset"
	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/plan"
	"github.com/sluice/sluice/pkg/ipfamily"
)

// A recent list holds 100 clients. So with Options.ClientSets an endpoint of a
// Service with affinity also has an ipset, which holds the others. The lists stay,
// and are asked first: kube-proxy keeps only those, before a swap and after a rollback.

const (
	// clientsPerPort is how many clients the sets of a port have room for from the start.
	clientsPerPort = 1 << 16
	// maxClientSets bounds a family's sets, since the kernel finds a set by going through
	// all names, and has room for 65,534 in all. Services beyond it have only the lists.
	maxClientSets = 8192
)

// ClientSetPrefix starts the name of each of a family's sets of clients.
func ClientSetPrefix(family ipfamily.Family) string {
	if family == ipfamily.IPv6 {
		return "SLUICE-6-"
	}
	return "SLUICE-4-"
}

func (p picker) endpointHash(e netip.AddrPort) string {
	return hash(portID(p.service.Name, p.port.ServicePort) + e.String())
}

func (p picker) clientSet(e netip.AddrPort) string {
	return ClientSetPrefix(p.Family) + p.endpointHash(e)
}

// recallFromSets returns the rules for the clients that the lists have forgotten.
func (p picker) recallFromSets(endpoints []netip.AddrPort) (rules []string) {
	for _, e := range endpoints {
		rules = append(rules, p.choose("-m set --match-set "+p.clientSet(e)+" src ", e))
	}
	return rules
}

// rememberingChain records a client, or restarts its time-out, and sends it to e.
func (p picker) rememberingChain(e netip.AddrPort) string {
	var rules []string
	if p.Lacks.BPF {
		rules = append(rules, "-s "+host(e.Addr())+" -j "+markMasq)
	}
	name := endpointPrefix + "8" + p.endpointHash(e)[1:]
	p.chains[name] = append(rules, "-j SET --add-set "+p.clientSet(e)+" src --exist", p.dnat(p.recent("--set", e), e))
	return name
}

// clientSets returns the sets that a Service's rules use, by name.
func (o Options) clientSets(v Version) map[string]ipset.Spec {
	if v.base == nil || !o.ClientSets || !(picker{Options: o, service: v.base.Service}).sticky() {
		return nil
	}
	sets := map[string]ipset.Spec{}
	for i := range v.base.Ports {
		base, now := &v.base.Ports[i], &v.Current.Ports[i]
		p := picker{Options: o, service: v.base.Service, port: base}
		share := func(endpoints []netip.AddrPort) {
			for _, e := range endpoints {
				// A power of two, so that few changes of a Service change it.
				name, room := p.clientSet(e), clientsPerPort>>(bits.Len(uint(len(endpoints)))-1)
				sets[name] = ipset.Spec{
					Room: max(room, sets[name].Room), Timeout: time.Duration(p.service.AffinitySeconds) * time.Second,
				}
			}
		}
		if plan.UsesCluster(v.base, base) {
			share(now.Cluster)
		}
		if plan.UsesLocal(v.base, base) {
			share(now.Local)
		}
	}
	return sets
}

// setLedger knows which Services have sets.
type setLedger struct {
	services map[model.Name]map[string]ipset.Spec
	count    int
	changes  map[string]ipset.Spec
	refused  model.Name // the first Service for which there was no room
}

// admit records a Service's sets, and returns the options for its rules.
func (l *setLedger) admit(o Options, name model.Name, v Version) Options {
	old, sets := l.services[name], o.clientSets(v)
	limit := maxClientSets
	if old != nil { // It does not lose them for one more endpoint.
		limit += maxClientSets / 2
	}
	if l.count-len(old)+len(sets) > limit && len(sets) > 0 {
		o.ClientSets, sets, l.refused = false, nil, cmp.Or(l.refused, name)
	}
	if len(old)+len(sets) == 0 {
		return o
	}
	if l.services == nil {
		l.services = map[model.Name]map[string]ipset.Spec{}
	}
	if l.changes == nil {
		l.changes = map[string]ipset.Spec{}
	}
	for set := range old {
		l.changes[set] = ipset.Spec{}
	}
	maps.Copy(l.changes, sets)
	l.count += len(sets) - len(old)
	l.services[name] = sets
	if len(sets) == 0 {
		delete(l.services, name)
	}
	return o
}

// FirstWithoutSets returns the first Service that had to do without ipsets because of their number.
func (r *Ruleset) FirstWithoutSets() (service model.Name, found bool) {
	return r.sets.refused, r.sets.refused != model.Name{}
}

// ChangedSets returns the ipsets that may have changed since the last call. One
// that is no longer used has the zero Spec.
func (r *Ruleset) ChangedSets() map[string]ipset.Spec {
	changes := r.sets.changes
	r.sets.changes = nil
	return changes
}
