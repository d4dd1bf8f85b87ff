package proxier

import (
	"net/netip"
	"slices"
	"strings"

	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/rules"
	"github.com/sluice/sluice/internal/trace"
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
	namespace, name, _ := strings.Cut(service, "/")
	p.family(ipv6).requeue(model.Name{Namespace: namespace, Name: name})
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
		var leftOut func(netip.AddrPort) bool
		if adopted := f.adoptedEndpoints(w.Service); len(adopted) > 0 {
			leftOut = func(e netip.AddrPort) bool { return !model.Contains(adopted, e) }
		}
		f.proxier.prober.Watch(key, w.ProbeTargets(f.around.viewpoint), leftOut)
	}
	return f.proxier.settings.resolve(w.Entry, f.around.viewpoint, f.ejected(w.name))
}

// adoptedEndpoints returns where the rules of an earlier proxy send a Service's
// traffic, sorted. It returns nothing after the first commit.
func (f *family) adoptedEndpoints(service *model.Service) []netip.AddrPort {
	if service == nil || f.shared.synced { // The loop is its only writer.
		return nil
	}
	var all []netip.AddrPort
	for _, port := range service.Ports {
		cluster, local := rules.PortChains(service.Name, port)
		all = slices.Concat(all, trace.Endpoints(f.writer.Confirmed, cluster), trace.Endpoints(f.writer.Confirmed, local))
	}
	slices.SortFunc(all, netip.AddrPort.Compare)
	return all
}
