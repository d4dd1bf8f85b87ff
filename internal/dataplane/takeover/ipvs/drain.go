package ipvs

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	lvs "github.com/cloudflare/ipvs"
	"github.com/vishvananda/netlink"

	"github.com/sluice/sluice/internal/host"
	"github.com/sluice/sluice/internal/host/localroute"
	"github.com/sluice/sluice/internal/host/sockets"
	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/plan"
	"github.com/sluice/sluice/pkg/ipfamily"
	"github.com/sluice/sluice/pkg/report"
)

// draining marks a virtual service that a drain has seen. No scheduler reads this flag, and
// every release of kube-proxy clears it in its first write.
const draining = lvs.ServiceSchedulerOpt3

// Drain takes kube-proxy's virtual services away as their connections end. It
// keeps no state of its own, so a new process carries on where the last stopped.
type Drain struct {
	// Exclude has the addresses of virtual services that are never touched.
	Exclude []netip.Prefix
	// Limit is how long open connections are waited for.
	Limit time.Duration
	// Listed returns the endpoints that a Service port still has, ready or not.
	Listed func(plan.Claim) []model.Description
}

// Step removes what is no longer needed, and returns the rest, or nil if there is
// no kube-ipvs0. It changes only the families of the plans, whose rules must be
// in the kernel, so that IPVS gets no new connections. A nil plan has no Services.
func (d Drain) Step(plans map[ipfamily.Family]*plan.Plan) (left *report.Drain, err error) {
	err = withIPVS(func(l *link, t table) error {
		s := step{Drain: d, link: l, table: t, left: report.Drain{Since: l.drainingSince()}}
		for _, family := range ipfamily.All() {
			p, drain := plans[family]
			if err := s.family(family, p, drain); err != nil {
				return err
			}
		}
		left, s.left.Until = &s.left, s.left.Since.Add(d.Limit)
		return nil
	})
	return left, err
}

// step is one pass of a Drain.
type step struct {
	Drain
	link  *link
	table table
	left  report.Drain
}

func (s *step) overdue() bool { return time.Since(s.left.Since) >= s.Limit }

func (s *step) family(family ipfamily.Family, p *plan.Plan, drain bool) error {
	services, listErr := s.table.list(family)
	owner, ownerErr := newOwner(s.link, family, s.Exclude, p)
	bound, boundErr := s.link.addresses(family)
	if err := errors.Join(listErr, ownerErr, boundErr); err != nil {
		return err
	}
	fresh := drain && slices.ContainsFunc(services, func(v VirtualService) bool {
		return owner.owns(v) && writtenByKubeProxy(v)
	})
	if fresh || s.left.Since.IsZero() {
		s.left.Since = time.Now().Truncate(time.Second)
		if err := s.link.setDrainingSince(s.left.Since); err != nil {
			return fmt.Errorf("note the start of the drain on %s: %w", host.IPVSLink, err)
		}
	}
	needed := map[netip.Addr]bool{}
	for _, v := range services {
		open := connections(v.Servers)
		if owner.owns(v) && drain {
			var err error
			open, err = s.service(v, owner)
			if err != nil {
				return fmt.Errorf("drain the virtual service %s: %w", v.Frontend, err)
			}
		}
		needed[v.Frontend.Addr] = needed[v.Frontend.Addr] || open > 0
		if owner.owns(v) && (open > 0 || !drain) {
			s.left.VirtualServices++
			s.left.Connections += open
		}
	}
	s.left.Addresses += len(bound)
	if !drain {
		return nil
	}
	return s.addresses(family, p, bound, needed)
}

// writtenByKubeProxy reports whether kube-proxy has run since the last drain of a virtual
// service. The drain of Sluice's earlier releases set no flag, and left no weight.
func writtenByKubeProxy(v VirtualService) bool {
	return v.id.Flags&draining == 0 && slices.ContainsFunc(v.Servers, func(r RealServer) bool { return r.Weight > 0 })
}

func connections(servers []RealServer) (sum int) {
	for _, r := range servers {
		sum += r.Connections
	}
	return sum
}

// service drains one virtual service, and returns how many connections stay.
func (s *step) service(v VirtualService, owner owner) (open int, err error) {
	client := s.table.client
	if connections(v.Servers) == 0 || s.overdue() {
		return 0, unlessGone(client.RemoveService(v.id))
	}
	hides, err := hidesListener(v.Frontend, owner)
	if err != nil {
		return 0, err
	}
	if hides {
		return 0, unlessGone(client.RemoveService(v.id))
	}
	if v.id.Flags&draining == 0 { // Before any weight, which would look like kube-proxy's work.
		v.id.Flags |= draining
		if err := client.UpdateService(v.id); err != nil {
			return 0, unlessGone(err)
		}
	}
	weights := s.weights(v.Frontend, owner)
	for _, r := range v.Servers {
		weight, stays := weights[r.Addr]
		if !stays {
			err = errors.Join(err, unlessGone(client.RemoveDestination(v.id, r.id)))
			continue
		}
		open += r.Connections
		if r.id.Weight != weight {
			r.id.Weight = weight
			err = errors.Join(err, unlessGone(client.UpdateDestination(v.id, r.id)))
		}
	}
	if open == 0 {
		err = errors.Join(err, unlessGone(client.RemoveService(v.id)))
	}
	return open, err
}

// weights returns the real servers that may keep their connections, each with its weight.
//
// That is kube-proxy's 1 wherever kube-proxy would use the server, since before 1.26 it never
// raises a weight that it finds, and would refuse connections for good after a rollback. The
// weight draws no connections meanwhile, because DNAT takes them first. But IPVS sees the node's own
// packets before a rule can refuse them, so what must get no connection has the weight 0.
func (d Drain) weights(f plan.Frontend, owner owner) map[netip.AddrPort]uint32 {
	claim, ok := owner.claim(f)
	if !ok {
		return nil
	}
	conn := plan.Connection{Frontend: f, To: f.Addr, From: plan.Client{Addr: owner.plan.Node.NodeIP, Node: true}}
	if claim.Kind == plan.NodePort {
		conn.Frontend = onNode(f)
	}
	// Source ranges leave a frontend open to others. IPVS never held the node itself to them.
	verdict := owner.plan.Verdict(conn)
	served := verdict.Action == plan.Forward || verdict.Reason == plan.SourceNotAllowed

	weights := map[netip.AddrPort]uint32{}
	for _, endpoint := range d.Listed(claim) {
		switch {
		case f.Protocol == model.UDP && !model.Contains(claim.Port.Serving, endpoint.Target):
			// It goes, as for any UDP flow, which would never end by itself.
		case served && endpoint.Usable:
			weights[endpoint.Target] = 1
		default:
			weights[endpoint.Target] = 0
		}
	}
	return weights
}

// hidesListener reports whether a program of the node has bound a ClusterIP and its port, as a node-local DNS
// cache does. Such a program keeps its packets from conntrack, so no rule leads them past IPVS, which would take
// them from it for as long as the drain lasts.
func hidesListener(f plan.Frontend, owner owner) (bool, error) {
	claim, ok := owner.claim(f)
	if !ok || claim.Kind != plan.ClusterIP || !slices.Contains(owner.node, f.Addr) {
		return false, nil
	}
	all, err := sockets.List()
	for socket := range all {
		if socket.Remote.Port() == 0 && socket.Local == netip.AddrPortFrom(f.Addr, f.Port) {
			return true, nil
		}
	}
	return false, err
}

// addresses removes those that neither IPVS nor a socket of the node still uses.
// One that stays local goes as soon as it has its route, which serves the sockets too.
func (s *step) addresses(family ipfamily.Family, p *plan.Plan, bound, needed map[netip.Addr]bool) error {
	routed, err := localroute.List(family, localroute.Leased)
	if err != nil {
		return err
	}
	var unused []netip.Addr
	for addr := range bound {
		if !needed[addr] || s.overdue() {
			unused = append(unused, addr)
		}
	}
	sources := map[netip.Addr]bool{}
	if len(unused) > 0 && !s.overdue() {
		all, err := sockets.List()
		if err != nil {
			return err
		}
		for socket := range all {
			if socket.Inode != 0 && socket.Remote.Port() != 0 {
				sources[socket.Local.Addr()] = true
			}
		}
	}
	for _, addr := range unused {
		_, hasRoute := routed[addr]
		staysLocal := p != nil && p.Node.MakesAddressesLocal() && p.Guarded(addr)
		if !hasRoute && (sources[addr] || staysLocal && !s.overdue()) {
			continue
		}
		if err := s.link.removeAddress(addr); err != nil {
			return err
		}
		s.left.Addresses--
	}
	return nil
}

// RemoveServices removes kube-proxy's virtual services and their addresses at
// once, with any connections that they carry.
func RemoveServices(exclude []netip.Prefix) error {
	_, err := Drain{Exclude: exclude}.Step(map[ipfamily.Family]*plan.Plan{ipfamily.IPv4: nil, ipfamily.IPv6: nil})
	return err
}

// RemoveRest removes the ipsets and kube-ipvs0. It comes after the virtual
// services, which are known by these, and after the rules that use the sets.
func RemoveRest() error {
	failure := destroySets()
	l, err := findLink()
	if l != nil {
		err = unlessGone(netlink.LinkDel(l.Link))
		if err != nil {
			err = fmt.Errorf("delete %s: %w", host.IPVSLink, err)
		}
	}
	return errors.Join(failure, err, removeStrayRoutes())
}
