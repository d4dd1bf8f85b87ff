package compare

import (
	"maps"
	"net/netip"
	"slices"

	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/plan"
	"github.com/sluice/sluice/pkg/proxier"
)

// subject is one Service in one IP family.
type subject struct {
	*model.Resolved
	entry            model.Entry
	plan             *plan.Plan
	mode             string
	probed, failover bool
}

func (s subject) hasPort(test func(model.Port) bool) bool { return slices.ContainsFunc(s.Ports, test) }

func (s subject) listedExternalIPs() []netip.Addr {
	return model.AddrsOf(s.Service.ExternalIPs, s.plan.Node.Family)
}

func hasNodePort(p model.Port) bool { return p.NodePort != 0 }

func empty(p model.Port) bool { return len(p.Cluster) == 0 }

// A row is one of docs/differences.md that touches some Services and not others.
type row struct {
	area, change string
	touches      func(subject) bool
}

// rows has them by their Impact. A Minor one that does change a frontend's verdict or
// endpoints shows as a Difference too.
var rows = map[Impact][]row{
	Major: {
		{"Source ranges of one IP family",
			"the load balancer admits nobody in the other: add a range for it", subject.Closed},
		{"A load balancer's address in `externalIPs`", "its source ranges apply there too", func(s subject) bool {
			return s.mode != plan.ModeNFTables && s.RestrictsSources &&
				len(model.Without(s.LoadBalancerIPs, s.listedExternalIPs())) < len(s.LoadBalancerIPs)
		}},
		{"`primary` in a family in which the Node has no address",
			"their NodePorts are closed in it", func(s subject) bool {
				n := &s.plan.Node
				return !n.NodeIP.IsValid() && !n.NodePorts.All && len(n.NodePorts.Only) == 0 && s.hasPort(hasNodePort)
			}},
		{"Slice owned by an earlier Service of the same name", "its endpoints are set aside", hasStaleSlice},
		{"Labels that hide an object",
			"it or a slice of it is hidden from kube-proxy, and not from Sluice", func(s subject) bool {
				stray := func(slice *model.Slice) bool { return slice.StrayLabel }
				return s.Service.StrayLabel || slices.ContainsFunc(s.entry.Slices, stray)
			}},
		{"`externalIPs`", "they are turned off by a feature gate", func(s subject) bool {
			return len(s.ExternalIPs) == 0 && len(model.Without(s.listedExternalIPs(), s.LoadBalancerIPs)) > 0
		}},
	},
	Minor: {
		{"Two Services with one address and port", "the winner is chosen by rule, and may be another", isContested},
		{"Copies of an endpoint that disagree", "the ready one wins", hasDisagreeingCopies},
		{"Choosing an endpoint", "their annotations choose a scheduler, a slow start or weights", func(s subject) bool {
			weighted := func(p model.Port) bool { return p.Given != nil }
			return s.Service.Scheduler != "" || s.Service.SlowStart > 0 || s.hasPort(weighted)
		}},
		{"A source outside the ranges of an empty load balancer, in mode nftables",
			"it is refused, not dropped", func(s subject) bool {
				restricted := len(s.LoadBalancerIPs) > 0 && s.RestrictsSources
				return s.mode == plan.ModeNFTables && restricted && s.hasPort(empty)
			}},
		{"The node's own connects to an empty load balancer IP or externalIP",
			"they are rejected", func(s subject) bool {
				return s.mode == plan.ModeIPTables && len(s.LoadBalancerIPs)+len(s.ExternalIPs) > 0 && s.hasPort(empty)
			}},
		{"ClientIP affinity in mode nftables", "a client gets one pod for all ports", func(s subject) bool {
			return s.mode == plan.ModeNFTables && s.Service.AffinitySeconds > 0 && len(s.Ports) > 1
		}},
		{"Local traffic policies in mode ipvs",
			"they follow the API, as in kube-proxy's other modes", func(s subject) bool {
				return s.mode == plan.ModeIPVS && (s.Service.InternalLocal || s.Service.ExternalLocal)
			}},
		{"Modes", "without IPVS, a client that affinity or a hash keeps to one pod may move once",
			func(s subject) bool {
				return s.mode == plan.ModeIPVS && (s.Service.AffinitySeconds > 0 || s.Scheduler == model.SourceHash)
			}},
	},
	Harmless: {
		{"TCP to a Service without endpoints", "a reset in place of ICMP", func(s subject) bool {
			return s.hasPort(func(p model.Port) bool { return empty(p) && p.Protocol == model.TCP })
		}},
		{"Dead endpoints that the API calls ready", "they are left out once they fail their clients",
			func(s subject) bool {
				return s.failover && s.hasPort(func(p model.Port) bool { return len(p.Cluster) > 1 })
			}},
		{"Dead endpoints of `default/kubernetes`", "endpoints are probed, and dead ones left out",
			func(s subject) bool {
				return s.probed
			}},
		{"NodePorts", "a socket holds each, so that no other program takes it", func(s subject) bool {
			return s.hasPort(hasNodePort)
		}},
		{"healthCheckNodePort addresses", "they follow the node's addresses", func(s subject) bool {
			return s.Service.HealthCheckPort != 0
		}},
		{"Stale UDP flows", "they are cleared in more cases", func(s subject) bool {
			return s.hasPort(func(p model.Port) bool { return p.Protocol == model.UDP })
		}},
	},
}

func hasStaleSlice(s subject) bool {
	return s.hasPort(func(p model.Port) bool {
		described := s.entry.Describe(p.ServicePort, s.plan.Node.Viewpoint)
		return slices.ContainsFunc(described, func(d model.Description) bool { return d.Stale })
	})
}

func isContested(s subject) bool {
	for f := range plan.Claims(s.Resolved) {
		if len(s.plan.Losers(f)) > 0 {
			return true
		}
	}
	return false
}

func hasDisagreeingCopies(s subject) bool {
	states := map[netip.Addr][3]bool{}
	for _, slice := range s.entry.Slices {
		for _, e := range slice.Endpoints {
			state := [3]bool{e.Ready, e.Serving, e.Terminating}
			if earlier, copied := states[e.Addr]; copied && earlier != state {
				return true
			}
			states[e.Addr] = state
		}
	}
	return false
}

// affected returns the rows that touch any Service, the gravest first, and the number of Services.
func (c *cluster) affected(own proxier.Config) (found []Affected, services int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	all, subjects := map[model.Name]bool{}, []subject{}
	for p := range maps.Values(c.plans) {
		for name, r := range p.Services() {
			all[name] = true
			subjects = append(subjects, subject{
				Resolved: r, entry: c.store.Entry(name), plan: p.Plan, mode: c.planner.Mode,
				probed:   slices.Contains(own.ProbeServices, name.String()),
				failover: own.Failover && !r.Service.NoFailover,
			})
		}
	}
	for _, impact := range impacts {
		for _, row := range rows[impact] {
			var names []string
			for _, s := range subjects {
				if row.touches(s) {
					names = append(names, s.Service.Name.String())
				}
			}
			slices.Sort(names)
			if len(names) > 0 {
				found = append(found,
					Affected{Area: row.area, Change: row.change, Impact: impact, Services: slices.Compact(names)})
			}
		}
	}
	return found, len(all)
}
