package model

import (
	"cmp"
	"net/netip"
	"slices"

	"github.com/sluice/sluice/internal/model/liveness"
)

// AnnotationFailover, if "false", keeps all of a Service's endpoints in use, whatever its clients meet.
const AnnotationFailover = "sluice/failover"

// Ejected says why one of a Service's endpoints is out. It is nil if none is.
type Ejected func(Protocol, netip.AddrPort) liveness.Ejection

// Ejections returns the verdicts that count for the Service. scheduled adds those of the scheduled probes.
func (e Entry) Ejections(health liveness.Snapshot, scheduled bool) Ejected {
	if len(health) == 0 || e.Service == nil {
		return nil
	}
	return func(protocol Protocol, endpoint netip.AddrPort) liveness.Ejection {
		if scheduled && protocol == TCP && health.Out(liveness.Scheduled(endpoint)) {
			return health[liveness.Scheduled(endpoint)]
		}
		if e.Service.NoFailover {
			return liveness.Ejection{}
		}
		return health.Failed(uint8(protocol), endpoint)
	}
}

// mostOut is how many of a port's endpoints may be out, for one more to go for this cause.
//
// The others get the load of those that are out, and so at most three times their own. A
// silent port may be one that has too much already, so it at most doubles theirs.
func mostOut(cause liveness.Cause, endpoints int) int {
	switch cause {
	case liveness.FailsProbes:
		return endpoints
	case liveness.Silent:
		return endpoints / 2
	default:
		return endpoints * 2 / 3
	}
}

// inUse returns those that new connections go to: the ready ones, or else those that are draining.
func inUse(all []candidate) []candidate {
	if ready := filter(all, candidate.ready); len(ready) > 0 {
		return ready
	}
	return filter(all, candidate.draining)
}

// survivors leaves out the endpoints that are ejected, as far as mostOut allows. Where none
// would be left, the verdicts are more likely wrong than the API, and it returns them all.
func survivors(port ServicePort, all []candidate, ejected Ejected) []candidate {
	if ejected == nil {
		return all
	}
	out := map[netip.AddrPort]liveness.Ejection{}
	for _, c := range all {
		if e := ejected(port.Protocol, c.target()); e.Cause != liveness.None {
			out[c.target()] = e
		}
	}
	if len(out) == 0 {
		return all
	}
	used := targets(inUse(all))
	failing := slices.DeleteFunc(slices.Clone(used), func(e netip.AddrPort) bool {
		return out[e].Cause == liveness.None
	})
	slices.SortStableFunc(failing, func(a, b netip.AddrPort) int {
		return cmp.Or(cmp.Compare(out[a].Cause, out[b].Cause), out[a].Since.Compare(out[b].Since))
	})
	gone := 0
	for _, e := range failing {
		if gone < mostOut(out[e].Cause, len(used)) {
			gone++
		} else {
			delete(out, e)
		}
	}
	if gone == len(used) {
		return all
	}
	return filter(all, func(c candidate) bool { return out[c.target()].Cause == liveness.None })
}
