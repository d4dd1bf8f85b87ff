package compare

import (
	"cmp"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/plan"
	"github.com/sluice/sluice/pkg/iptrestore"
)

// traffic is every destination of Service traffic, before translation and after.
type traffic map[plan.Frontend]bool

func trafficOf(p *plan.Plan) traffic {
	t := nodePortTraffic(p)
	for f := range p.Frontends() {
		if f.HealthCheck || !f.Addr.IsValid() {
			continue
		}
		t[f] = true
		if claim, _ := p.Winner(f); claim.Kind == plan.ClusterIP { // Every port has one.
			for _, e := range slices.Concat(claim.Port.Cluster, claim.Port.Local) {
				t[plan.Frontend{Addr: e.Addr(), Port: e.Port(), Protocol: f.Protocol}] = true
			}
		}
	}
	return t
}

func nodePortTraffic(p *plan.Plan) traffic {
	t, addresses := traffic{}, p.Node.NodePortList()
	for f := range p.Frontends() {
		if !f.HealthCheck && !f.Addr.IsValid() {
			for _, f.Addr = range addresses {
				t[f] = true
			}
		}
	}
	return t
}

// conditions are what the rules on a path ask of a packet, as far as that can rule
// out Service traffic. The zero value asks nothing.
type conditions struct {
	protocol            string
	source, destination side
}

type side struct {
	prefix netip.Prefix
	// ports is a list as multiport has it, such as "80,8000:8080".
	ports string
}

// meets reports whether any of the traffic may meet the conditions. Those that name
// a source port are taken to be about replies.
func (t traffic) meets(c conditions) bool {
	service, protocol := c.destination, model.ParseProtocol(c.protocol)
	if c.source.ports != "" && c.destination.ports == "" {
		service = c.source
	}
	for f := range t {
		if (c.protocol == "" || f.Protocol == protocol) && service.has(f) {
			return true
		}
	}
	return false
}

func (s side) has(f plan.Frontend) bool {
	if s.prefix.IsValid() && !s.prefix.Contains(f.Addr) {
		return false
	}
	for span := range strings.SplitSeq(cmp.Or(s.ports, "0:65535"), ",") {
		from, to, _ := strings.Cut(span, ":")
		first, _ := strconv.Atoi(from) // iptables prints ports as numbers.
		last, _ := strconv.Atoi(cmp.Or(to, from))
		if first <= int(f.Port) && int(f.Port) <= last {
			return true
		}
	}
	return false
}

// foreignRule is another program's iptables rule.
type foreignRule struct {
	conditions
	// matches is the text before the target, without a comment. target includes its options.
	matches, target string
	// matchesNew is false for a rule that no first packet of a connection meets.
	matchesNew bool
}

// parseForeign reads a rule that packets reach under some conditions. Its own replace them.
func parseForeign(text string, reached conditions) foreignRule {
	r, words := foreignRule{conditions: reached, matchesNew: true}, iptrestore.SplitRule(text)
	if at := slices.Index(words, "--comment"); at >= 2 && at+1 < len(words) {
		words = slices.Delete(words, at-2, at+2)
	}
	if at := slices.IndexFunc(words, func(word string) bool { return word == "-j" || word == "-g" }); at >= 0 {
		words, r.target = words[:at], strings.Join(words[at+1:], " ")
	}
	r.matches = strings.Join(words, " ")
	for i := 1; i < len(words); i++ {
		if i > 1 && words[i-2] == "!" {
			continue
		}
		switch value := words[i]; words[i-1] {
		case "-p":
			r.protocol = value
		case "-s":
			r.source.prefix, _ = netip.ParsePrefix(value) // None for a mask with holes.
		case "-d":
			r.destination.prefix, _ = netip.ParsePrefix(value)
		case "--sport", "--sports":
			r.source.ports = value
		case "--dport", "--dports":
			r.destination.ports = value
		case "--ctstate", "--state":
			r.matchesNew = strings.Contains(value, "NEW") || strings.Contains(value, "NAT")
		}
	}
	return r
}
