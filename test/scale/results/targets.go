package results

import (
	"fmt"
	"math"
	"strconv"
)

// headlineProfile is the 150,000 pods of a 5,000-node cluster.
const headlineProfile = "10000x15"

// A target bounds one of Sluice's figures, on each backend.
type target struct {
	profile               string // Empty for every profile.
	metric                Metric
	nft, legacy, nftables float64 // The limit, as a multiple of the reference if there is one.
	reference             *reference
}

// A reference is the figure that a target is relative to. Empty fields are the judged figure's own.
type reference struct {
	Key
	bestUpstream bool
}

// anyValue is the limit of a target that only asks the proxy to finish.
var anyValue = math.Inf(1)

func upstream(m Metric) *reference { return &reference{Key: Key{Metric: m}, bestUpstream: true} }

// ownSmall is the base of the targets on growth.
var ownSmall = &reference{Key: Key{Profile: "1000x15"}}

// atRest is the base of the targets on stalls, which allow twice that and one write.
var atRest = &reference{Key: Key{Metric: StallRest}}

var targets = []target{
	{headlineProfile, Start, 1 / 2.5, 1 / 5.0, 1 / 6.0, upstream(Start)},
	{headlineProfile, Restart, 1 / 6.0, 1 / 8.0, 1 / 8.0, upstream(Restart)},
	{headlineProfile, Add, 1 / 12.0, 1 / 4.0, 1 / 150.0, upstream(Add)},
	{headlineProfile, Remove, 1 / 100.0, 1 / 3.5, 1 / 150.0, upstream(Remove)},
	{headlineProfile, NewService, 1 / 15.0, 1 / 5.0, 1 / 500.0, upstream(NewService)},
	{headlineProfile, ChurnLag, 1 / 8.0, 1 / 2.0, 1 / 150.0, upstream(ChurnLag)},
	{headlineProfile, ChurnCPU, 0.6, 0.7, 0.25, upstream(ChurnCPU)},
	{headlineProfile, Memory, 1 / 5.0, 1 / 5.0, 1 / 6.0, upstream(Memory)},
	{headlineProfile, PeakMemory, 1 / 4.0, 1 / 3.0, 1 / 6.0, upstream(PeakMemory)},

	// A full conntrack table is held to the same limits, against upstream with an empty one.
	{headlineProfile, ConntrackAdd, 1 / 12.0, 1 / 4.0, 1 / 150.0, upstream(Add)},
	{headlineProfile, ConntrackRemove, 1 / 100.0, 1 / 3.5, 1 / 150.0, upstream(Remove)},
	{headlineProfile, ConntrackLag, 1 / 8.0, 1 / 2.0, 1 / 150.0, upstream(ChurnLag)},
	{headlineProfile, ConntrackCPU, 0.6, 0.7, 0.25, upstream(ChurnCPU)},
	{headlineProfile, ConntrackPeak, 1 / 4.0, 1 / 3.0, 1 / 6.0, upstream(PeakMemory)},

	{"10000x2", Connect, 1.4, 1.4, 1.1, &reference{Key: Key{Proxy: UpstreamNFTables}}},
	{"30000x2", Connect, 1.4, 1.4, 1.4, ownSmall},
	{headlineProfile, Start, 10, 10, 10, ownSmall},
	{headlineProfile, StartMemory, 10, 10, 10, ownSmall},
	{headlineProfile, ChangeOwnCPU, 1.25, 1.25, 1.25, ownSmall}, // No growth, with a quarter for noise.
	{"", IdleCPU, 0.01, 0.01, 0.005, nil},

	{"1x5000", RollSpread, 1.25, 1.25, 1.25, nil},
	{"1x5000", RollSpreadAfter, 1.05, 1.05, 1.05, nil},
	{"1x5000", RollLag, 1, 1, 1, upstream(RollLag)},
	{"", RollStale, 0, 0, 0, nil},
	{"", TakeoverFailed, 0, 0, 0, nil},
	{"", FailedProbes, 0, 0, 0, nil},

	{"", LockShare, 0.5, 0.5, 0.5, nil},
	// An added endpoint takes one restore; a second one would make it twice that.
	{headlineProfile, LockRelease, 1.5, 1.5, 1.5, &reference{Key: Key{Metric: Add}}},
	{"", LockRival, anyValue, anyValue, anyValue, nil},

	{"", StallRejected, 3, 3, 3, atRest},
	{"", StallExplain, 3, 3, 3, atRest},
	{"", StallHits, 3, 3, 3, atRest},
	{"", StallIdleClients, 3, 3, 3, atRest},
	{"", ExplainWide, 1, 1, 1, nil},
	{"", ConntrackTop, 3, 3, 3, &reference{Key: Key{Metric: ConntrackRest}}},
	{"", RepairFlush, anyValue, anyValue, 3, nil},
	{"", RepairElement, anyValue, anyValue, 3, nil},
	{headlineProfile, RepairInChurn, anyValue, anyValue, 5, nil},
	{headlineProfile, RepairBesideNeighbour, anyValue, anyValue, 60, nil},
	{headlineProfile, FlushNoticed, anyValue, anyValue, 2, nil},
	{headlineProfile, NeighbourCPU, anyValue, anyValue, 0.02, nil},
	{"", ReloadMemory, anyValue, anyValue, 1.25, &reference{Key: Key{Proxy: UpstreamNFTables}}}, // A quarter for noise.
	{headlineProfile, ListenedStartMemory, anyValue, anyValue, 200e6, nil},
	{"", AffinityConnectHuge, anyValue, anyValue, 1.25, &reference{Key: Key{Metric: AffinityConnectSmall}}},
	{headlineProfile, Compare, 30, 30, 30, nil},

	{headlineProfile, Explain, 0.1, 0.1, 0.1, nil},
	{headlineProfile, ExplainNoCounters, 0.1, 0.1, 0.1, nil},
}

// The outcomes of a verdict.
const (
	met         = "met"
	missed      = "**missed**"
	noReference = "no reference"
)

// A verdict is a figure held against a target.
type verdict struct {
	figure       Figure
	goal, actual string
	outcome      string
}

func (s *Set) verdicts() []verdict {
	var all []verdict
	for _, t := range targets {
		for _, profile := range s.profiles() {
			if t.profile != "" && t.profile != profile {
				continue
			}
			limits := []float64{t.nft, t.legacy, t.nftables}
			for i, proxy := range []string{SluiceNFT, SluiceLegacy, SluiceNFTables} {
				if f, ok := s.Get(Key{profile, proxy, t.metric}); ok {
					all = append(all, s.judge(f, limits[i], t.reference))
				}
			}
		}
	}
	return all
}

func (s *Set) judge(f Figure, limit float64, r *reference) verdict {
	unit := f.Metric.describe().unit
	v := verdict{figure: f, goal: "at most " + unit.format(limit), actual: f.String(), outcome: missed}
	if limit == anyValue {
		v.goal = "finishes"
	}
	if r != nil && limit != anyValue {
		v.goal = r.goal(unit, limit)
		base, ok := s.resolve(r, f.Key)
		switch {
		case f.GaveUp:
		case !ok || base.GaveUp || base.Value <= 0:
			v.outcome = noReference
			return v
		default:
			v.actual = fmt.Sprintf("%s against %s: %s", f, base, ratio(f, base))
			limit *= base.Value
		}
	}
	if !f.GaveUp && f.Value <= limit {
		v.outcome = met
	}
	return v
}

func (s *Set) resolve(r *reference, key Key) (Figure, bool) {
	if r.Profile != "" {
		key.Profile = r.Profile
	}
	if r.Proxy != "" {
		key.Proxy = r.Proxy
	}
	if r.Metric != "" {
		key.Metric = r.Metric
	}
	if r.bestUpstream {
		return s.bestUpstream(key.Profile, key.Metric)
	}
	return s.Get(key)
}

func (r *reference) goal(unit Unit, limit float64) string {
	name := "its own " + strconv.Quote(r.Metric.describe().title)
	switch {
	case r.bestUpstream:
		name = "upstream's best"
	case r.Proxy != "":
		name = r.Proxy
	case r.Profile != "":
		name = "its own at " + r.Profile
	}
	if limit < 1 {
		return unit.compare(limit, 1) + " than " + name
	}
	return fmt.Sprintf("at most %g× %s", limit, name)
}

// ratio words f against base, with a dagger if they come from different runs.
func ratio(f, base Figure) string {
	if f.Value <= 0 {
		return "none"
	}
	text := f.Unit.compare(f.Value, base.Value)
	if f.Run != base.Run {
		text += "†"
	}
	return text
}
