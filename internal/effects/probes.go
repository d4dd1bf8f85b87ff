package effects

import (
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/sluice/sluice/internal/dataplane"
	"github.com/sluice/sluice/internal/effects/probe"
	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/pkg/ipfamily"
	"github.com/sluice/sluice/pkg/report"
)

// The prober knows a Service by its name, with this suffix in IPv6.
const ipv6Suffix = " (IPv6)"

// Probes probes the TCP endpoints of some Services, in both families. It is safe
// for concurrent use.
type Probes struct {
	*probe.Prober
	services []string
}

// NewProbes takes Services as namespace/name. changed is called when an endpoint
// is ejected or returns.
func NewProbes(services []string, interval time.Duration, limit int, changed func(ipfamily.Family, model.Name)) *Probes {
	return &Probes{services: services, Prober: probe.New(probe.Config{Interval: interval, Limit: limit, OnChange: func(key string) {
		family := ipfamily.IPv4
		service, found := strings.CutSuffix(key, ipv6Suffix)
		if found {
			family = ipfamily.IPv6
		}
		changed(family, model.ParseName(service))
	}})}
}

// key returns "" for a Service that is not probed.
func (p *Probes) key(family ipfamily.Family, name model.Name) string {
	key := name.String()
	switch {
	case !slices.Contains(p.services, key):
		return ""
	case family == ipfamily.IPv6:
		return key + ipv6Suffix
	}
	return key
}

// Follow keeps a Service's probes up to date. An endpoint that the adopted rules
// left out stays out until it answers: an earlier proxy may have found it dead.
func (p *Probes) Follow(name model.Name, entry model.Entry, v model.Viewpoint, adopted dataplane.Adopted) {
	key := p.key(v.Family, name)
	if key == "" {
		return
	}
	var used []netip.AddrPort
	for port, endpoints := range adopted.Of(entry.Resolve(v, nil)) {
		if port.Protocol == model.TCP {
			used = model.Union(used, endpoints)
		}
	}
	p.Watch(key, entry.ProbeTargets(v), func(e netip.AddrPort) bool { return len(used) > 0 && !model.Contains(used, e) })
}

// EjectedFrom returns the test for a Service's dead endpoints, or nil if it is not probed.
func (p *Probes) EjectedFrom(family ipfamily.Family, name model.Name) model.Ejected {
	key := p.key(family, name)
	if key == "" {
		return nil
	}
	return func(e netip.AddrPort) bool { return p.Ejected(key, e) }
}

// Ejections describes the ejected endpoints of the prober's Stats.
func Ejections(stats probe.Stats) (list []report.Ejection) {
	for _, e := range stats.Ejected {
		list = append(list, report.Ejection{Service: strings.TrimSuffix(e.Service, ipv6Suffix), Endpoint: e.Endpoint, Since: e.Since, Error: e.LastError})
	}
	return list
}
