package proxier

import (
	"net/netip"
	"slices"
	"strings"

	"github.com/sluice/sluice/internal/dataplane/iptables/rules"
	"github.com/sluice/sluice/internal/dataplane/iptables/trace"
	"github.com/sluice/sluice/internal/model"
)

// The prober knows a Service by its name, with this suffix in IPv6.
const ipv6Suffix = " (IPv6)"

// probeKey returns "" for a Service that is not probed.
func (f *family) probeKey(name model.Name) string {
	key := name.String()
	switch {
	case !slices.Contains(f.proxier.settings.ProbeServices, key):
		return ""
	case f.ipv6:
		return key + ipv6Suffix
	}
	return key
}

func (p *Proxier) probeChanged(key string) {
	service, ipv6 := strings.CutSuffix(key, ipv6Suffix)
	p.family(ipv6).requeue(model.ParseName(service))
}

func (f *family) ejected(name model.Name) model.Ejected {
	key := f.probeKey(name)
	if key == "" {
		return nil
	}
	return func(e netip.AddrPort) bool { return f.proxier.prober.Ejected(key, e) }
}

// resolve works out a Service's endpoints, and keeps its probes up to date.
func (f *family) resolve(w work) *model.Resolved {
	if key := f.probeKey(w.name); key != "" {
		f.proxier.prober.Watch(key, w.ProbeTargets(f.around.viewpoint), f.leftOutBefore(w.Service))
	}
	return f.proxier.settings.resolve(w.Entry, f.around.viewpoint, f.ejected(w.name))
}

// leftOutBefore tells the TCP endpoints that an earlier proxy did not use. It
// returns nil if that proxy left no rules for the Service.
func (f *family) leftOutBefore(service *model.Service) func(netip.AddrPort) bool {
	var used []netip.AddrPort
	for port, endpoints := range f.adoptedEndpoints(service) {
		if port.Protocol == model.TCP {
			used = append(used, endpoints...)
		}
	}
	if len(used) == 0 {
		return nil
	}
	return func(e netip.AddrPort) bool { return !slices.Contains(used, e) }
}

// adoptedEndpoints returns where the rules of an earlier proxy send each port's
// traffic, sorted. It returns nothing after the first commit.
func (f *family) adoptedEndpoints(service *model.Service) map[model.ServicePort][]netip.AddrPort {
	if service == nil || f.shared.synced { // The loop is its only writer.
		return nil
	}
	adopted := map[model.ServicePort][]netip.AddrPort{}
	for _, port := range service.Ports {
		cluster, local := rules.PortChains(service.Name, port)
		if all := slices.Concat(trace.Endpoints(f.writer.Confirmed, cluster), trace.Endpoints(f.writer.Confirmed, local)); len(all) > 0 {
			slices.SortFunc(all, netip.AddrPort.Compare)
			adopted[port] = all
		}
	}
	return adopted
}
