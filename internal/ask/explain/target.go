package explain

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"regexp"
	"strconv"
	"strings"

	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/plan"
	"github.com/sluice/sluice/pkg/ipfamily"
	"github.com/sluice/sluice/pkg/report"
)

// match is a frontend that a target names, and the address to connect to.
type match struct {
	family   *Family
	frontend plan.Frontend
	address  netip.Addr
}

var (
	// An optional address, a port, an optional protocol.
	portTarget    = regexp.MustCompile(`^(?:(\[[^\]]*\]|[0-9.]*):)?([0-9]+)(?:/((?i)tcp|udp|sctp))?$`)
	serviceTarget = regexp.MustCompile(`^(?:([\w.-]+)/)?([\w.-]+)(?::([\w-]+))?$`)
	dnsTarget     = regexp.MustCompile(`^([a-z][\w-]*)\.([\w-]+)(?:\.svc(?:\.[\w.-]*)?)?(:[\w-]+)?$`)
	chainTarget   = regexp.MustCompile(`^((KUBE|SLUICE)-[A-Za-z0-9-]+|service-sluice/(hairpin|nat-[a-z]+|\S+/\S+))$`)
)

const targetForms = "want namespace/name, address:port[/protocol], a NodePort or a chain name"

// normalize turns a Service's DNS name, as an application's log shows it, into
// namespace/name.
func normalize(target string) string {
	return dnsTarget.ReplaceAllString(strings.TrimSpace(target), "$2/$1$3")
}

// find returns what a target names, and the answer to give if that is nothing.
func (n Node) find(target string) (found []match, miss report.Frontend, err error) {
	miss.Verdict = report.NotAService
	addr, isAddr := model.ParseAddr(strings.Trim(target, "[]"))
	port, service := portTarget.FindStringSubmatch(target), serviceTarget.FindStringSubmatch(target)
	switch {
	case isAddr:
		miss.Address, miss.Reason = addr, "no Service has this address"
		found = n.findAddress(addr)
	case port != nil:
		found, err = n.findPort(port[1], port[2], port[3], &miss)
	case chainTarget.MatchString(target):
		found = n.findChain(target, &miss)
	case service != nil && !strings.Contains(service[1]+service[2], "."):
		found = n.findService(model.Name{Namespace: cmp.Or(service[1], "default"), Name: service[2]}, service[3], &miss)
	default:
		err = errors.New(targetForms)
	}
	if err != nil {
		err = fmt.Errorf("target %q: %w", target, err)
	}
	return found, miss, err
}

func (n Node) findAddress(addr netip.Addr) (found []match) {
	for i := range n.Families {
		for frontend := range n.Families[i].Plan.FrontendsAt(addr) {
			found = append(found, match{&n.Families[i], frontend, addr})
		}
	}
	return found
}

func (n Node) findPort(address, number, protocol string, miss *report.Frontend) ([]match, error) {
	port, err := strconv.ParseUint(number, 10, 16)
	if err != nil || port == 0 {
		return nil, fmt.Errorf("%s is not a port from 1 to 65535", number)
	}
	addr, ok := model.ParseAddr(strings.Trim(address, "[]"))
	if !ok && address != "" {
		return nil, fmt.Errorf("%s is not an IP address", address)
	}
	miss.Address = addr
	miss.Port = uint16(port)
	miss.Protocol = strings.ToUpper(protocol)
	miss.Reason = "no Service has this address and port"
	if !ok {
		miss.Reason = "no Service has this NodePort"
	}
	protocols := []model.Protocol{model.TCP, model.UDP, model.SCTP}
	if protocol != "" {
		protocols = []model.Protocol{model.ParseProtocol(strings.ToUpper(protocol))}
	}
	var found []match
	for i := range n.Families {
		if f := &n.Families[i]; !ok || ipfamily.Of(addr) == f.Plan.Node.Family {
			for _, p := range protocols {
				found = append(found, f.lookUp(plan.Frontend{Addr: addr, Port: uint16(port), Protocol: p}, miss)...)
			}
		}
	}
	return found, nil
}

// lookUp tries a frontend as it is, and then as a port of the node.
func (f *Family) lookUp(frontend plan.Frontend, miss *report.Frontend) []match {
	m := match{f, frontend, frontend.Addr}
	if _, ok := f.Plan.Winner(m.frontend); ok {
		return []match{m}
	}
	if m.address.IsValid() && !f.Plan.Node.IsLocal(m.address) {
		f.noteGuard(frontend, miss)
		return nil
	}
	m.frontend.Addr = netip.Addr{}
	if _, ok := f.Plan.Winner(m.frontend); ok {
		return []match{m}
	}
	m.frontend.HealthCheck = true
	if claim, ok := f.Plan.Winner(m.frontend); ok {
		miss.Reason = fmt.Sprintf("this is the healthCheckNodePort of %v, which the proxy answers itself",
			claim.Service.Name)
	}
	return nil
}

func (f *Family) noteGuard(frontend plan.Frontend, miss *report.Frontend) {
	verdict := f.Plan.Verdict(plan.Connection{Frontend: frontend, To: frontend.Addr})
	if verdict.Action != plan.Ignore {
		const note = "the connection is %s, since this mode guards the addresses of Services"
		miss.Notes = []string{fmt.Sprintf(note, Verdicts[verdict.Action])}
	}
}

// findService takes a port's name or number, or "" for all ports.
func (n Node) findService(name model.Name, port string, miss *report.Frontend) []match {
	miss.Reason = "no Service of this name is proxied (headless and ExternalName Services are not)"
	entry := n.Objects.Entry(name)
	if entry.Unproxied {
		miss.Service = name.String()
		miss.Reason = "the Service is headless, an ExternalName or another proxy's, and so gets no rules"
		return nil
	}
	exists := entry.Service != nil
	if exists {
		miss.Service, miss.Reason = name.String(), "the Service has no rules for such a port on this node"
	}
	var found []match
	for i := range n.Families {
		f := &n.Families[i]
		if exists {
			miss.Notes = append(miss.Notes, n.service(f, name).notes...)
		}
		found = append(found, f.frontendsOf(name, func(p *model.Port) bool {
			return port == "" || port == p.Name || port == strconv.Itoa(int(p.Port))
		})...)
	}
	return found
}

func (f *Family) frontendsOf(name model.Name, pick func(*model.Port) bool) []match {
	var found []match
	seen := map[plan.Frontend]bool{}
	for frontend, claim := range plan.Claims(f.Plan.Service(name)) {
		if !frontend.HealthCheck && pick(claim.Port) && !seen[frontend] {
			found, seen[frontend] = append(found, match{f, frontend, frontend.Addr}), true
		}
	}
	return found
}

func (n Node) findChain(name string, miss *report.Frontend) (found []match) {
	miss.Reason = "this proxy has no such chain"
	for i := range n.Families {
		f := &n.Families[i]
		switch chain, exists := f.Rules.Chain(name); {
		case !exists:
		case chain.Service.Name != "":
			found = append(found, f.frontendsOf(chain.Service,
				func(p *model.Port) bool { return p.Name == chain.Port.Name && p.Protocol == chain.Port.Protocol })...)
		case miss.Family == "":
			miss.Family = string(f.Plan.Node.Family)
			miss.Reason = "all Services share this chain"
			miss.Rules = chain.Rules
		}
	}
	return found
}
