package rules

import (
	"hash/crc32"
	"math"
	"math/bits"
	"net/netip"
	"slices"
	"strconv"

	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/pkg/ipfamily"
)

// Above maxFlat endpoints a chain picks a bucket first, so that a packet meets
// few rules and one endpoint's change rewrites few.
const (
	maxFlat    = 128
	bucketSize = 64
)

// buckets splits a set by a hash of each endpoint, which keeps the others in
// place when one comes or goes. Some buckets may be empty.
func buckets(set []netip.AddrPort) [][]netip.AddrPort {
	if len(set) <= maxFlat {
		return [][]netip.AddrPort{set}
	}
	out := make([][]netip.AddrPort, 1<<bits.Len(uint((len(set)-1)/bucketSize)))
	for _, e := range set {
		addr := e.Addr().As16()
		i := crc32.ChecksumIEEE(addr[:]) % uint32(len(out))
		out[i] = append(out[i], e)
	}
	return out
}

// picker renders the chains that choose one of a port's endpoints.
type picker struct {
	Options
	service   *model.Service
	scheduler model.Scheduler
	port      *model.Port
	weights   model.Weights // of the list that is rendered
	chains    chainSet
}

// render writes chain with a spread over set by weight, less the rules of the
// endpoints that are no longer in current.
func (p picker) render(chain string, head []string, set, current []netip.AddrPort) {
	hashed := p.hashes(p.scheduler)
	if p.Lacks.Statistic && !hashed {
		set = set[:1]
	}
	rules := slices.Grow(slices.Clone(head), len(set)+1)
	if p.sticky() {
		rules = append(rules, p.recall(model.Intersect(set, current))...)
	}
	if hashed { // Without buckets, since most clients would move when their number changes.
		for _, d := range p.hashDraws(set, p.weights) {
			rules = p.addDraw(rules, d, !model.Contains(current, d.endpoint))
		}
		p.chains[chain] = rules
		return
	}
	split := buckets(set)
	if len(split) == 1 {
		p.chains[chain] = p.spread(rules, p.shares(chain, set), set, current)
		return
	}
	left := p.weights.Sum(set)
	for i, bucket := range split {
		if len(bucket) == 0 {
			continue
		}
		// The names outlast a change in the number of buckets, or the old ones would
		// be in the table beside the new ones, and need a write of their own to go.
		name := bucketPrefix + hash(chain + "/" + strconv.Itoa(i))[1:]
		// By chance under every scheduler: nth cannot take unequal shares. Nor could
		// a bucket's count start somewhere else without a rewrite of all the buckets.
		p.chains[name] = p.spread(nil, p.chances(bucket), bucket, current)
		weight := p.weights.Sum(bucket)
		rules = append(rules, chance(weight, left)+"-j "+name)
		left -= weight
	}
	p.chains[chain] = rules
}

func (p picker) sticky() bool { return p.service.AffinitySeconds > 0 && !p.Lacks.Recent }

// recall returns the rules that send a known client to its endpoint.
func (p picker) recall(endpoints []netip.AddrPort) (rules []string) {
	check := "--update" // Each connection restarts the timeout.
	if p.ClientSets {
		check = "--rcheck" // The endpoint's chain does that.
	}
	check += " --seconds " + strconv.Itoa(int(p.service.AffinitySeconds)) + " --reap"
	for _, e := range endpoints {
		rules = append(rules, p.choose(p.recent(check, e), e))
	}
	if p.ClientSets {
		rules = append(rules, p.recallFromSets(endpoints)...)
	}
	return rules
}

// add appends the rule that gives e a new client who passes matches, unless e was withdrawn.
func (p picker) add(rules []string, matches string, e netip.AddrPort, current []netip.AddrPort) []string {
	if !model.Contains(current, e) {
		return rules
	}
	return append(rules, p.take(matches, e))
}

// take returns the rule that gives e a new client who passes matches.
func (p picker) take(matches string, e netip.AddrPort) string {
	if p.sticky() && !p.ClientSets {
		matches += p.recent("--set", e) // After the dice, or it would record every client.
	}
	return p.choose(matches, e)
}

// spread appends a rule for each endpoint that takes its share of what is left.
func (p picker) spread(rules []string, share func(i int) string, set, current []netip.AddrPort) []string {
	for i, e := range set {
		rules = p.add(rules, share(i), e, current)
	}
	if p.CatchAll && len(set) > 1 {
		rules = p.add(rules, "", set[0], current)
	}
	return rules
}

// chances returns, for the ith endpoint of a set, the match that passes its part of what is left.
func (p picker) chances(set []netip.AddrPort) func(i int) string {
	if p.weights == nil {
		return func(i int) string { return chance(1, len(set)-i) }
	}
	left := make([]int, len(set)+1)
	for i, e := range slices.Backward(set) {
		left[i] = left[i+1] + p.weights.Of(e)
	}
	return func(i int) string { return chance(left[i]-left[i+1], left[i]) }
}

// shares is chances, but counts for a round-robin without weights.
func (p picker) shares(chain string, set []netip.AddrPort) func(i int) string {
	if p.scheduler != model.RoundRobin || p.weights != nil {
		return p.chances(set)
	}
	// The counters start again whenever the chain is loaded. Each node and each change
	// begins at another endpoint, or the same few would get all connections under churn.
	n, turn := len(set), p.port.Turn+p.shift
	first := (int(crc32.ChecksumIEEE(append(p.NodeIP.AsSlice(), chain...))%uint32(n)) + turn.Start(n)) % n
	return func(i int) string {
		if i == n-1 {
			return ""
		}
		skipped := 0
		if i < first {
			skipped = n - first
		}
		return "-m statistic --mode nth --every " + strconv.Itoa(n-i) + " --packet " + strconv.Itoa(skipped) + " "
	}
}

// choose returns the rule that sends a packet to e if it passes matches.
func (p picker) choose(matches string, e netip.AddrPort) string {
	switch {
	case p.ClientSets && p.sticky():
		return matches + "-j " + p.rememberingChain(e)
	case p.Lacks.BPF:
		return matches + "-j " + p.endpointChain(e)
	}
	return p.dnat(matches, e)
}

func (p picker) dnat(matches string, e netip.AddrPort) string {
	var buf [48]byte
	return "-p " + p.port.Protocol.String() + " " + matches + "-j DNAT --to-destination " + string(e.AppendTo(buf[:0]))
}

func (p picker) recent(action string, e netip.AddrPort) string {
	mask := "255.255.255.255"
	if p.Family == ipfamily.IPv6 {
		mask = "ffff:ffff:ffff:ffff:ffff:ffff:ffff:ffff"
	}
	return "-m recent " + action + " --name " + AffinityList(p.service.Name, p.port.ServicePort, e) + " --mask " +
		mask + " --rsource "
}

// chance returns the match that passes n of every total packets.
func chance(n, total int) string {
	if n == 1 && total < len(oneIn) {
		return oneIn[total]
	}
	return formatChance(n, total)
}

var oneIn = func() (matches [maxFlat + 1]string) {
	for total := 1; total < len(matches); total++ {
		matches[total] = formatChance(1, total)
	}
	return matches
}()

// formatChance rounds as the kernel does, which keeps 31 bits.
func formatChance(n, total int) string {
	const one = 1 << 31
	if n == total {
		return ""
	}
	probability := math.Round(one*float64(n)/float64(total)) / one
	return "-m statistic --mode random --probability " + strconv.FormatFloat(probability, 'f', 11, 64) + " "
}
