package result

import (
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"slices"
	"time"

	"github.com/sluice/sluice/pkg/report"
)

// slowWrite is the age of a pending change from which a node counts as troubled.
const slowWrite = 10 * time.Second

// Progress is what a node tells anyone on its health port. It holds no name,
// address or count of Services.
type Progress struct {
	Version   string            `json:"version"`
	Mode      string            `json:"mode,omitempty"`
	Dataplane string            `json:"dataplane,omitempty"`
	Source    report.SourceKind `json:"source,omitempty"`
	// Healthy is what /livez would say. Synced is false until the first write.
	Healthy bool `json:"healthy"`
	Synced  bool `json:"synced"`
	// Families are those that the node serves.
	Families []string `json:"families,omitempty"`
	// Committed is as in report.Status.
	Committed report.Versions `json:"committed,omitzero"`
	// PendingSeconds is the age of the oldest change that is not yet written.
	PendingSeconds float64   `json:"pendingSeconds"`
	Troubles       []Trouble `json:"troubles,omitempty"`
	// Unreachable has a NodeDigest for each node on which a pod's whole address is dead, as seen from here.
	Unreachable []string `json:"unreachable,omitempty"`
	// Quarantined is set if the request gave the UID of a Service in quarantine.
	// Only someone who may read a Service knows its UID.
	Quarantined bool `json:"quarantined,omitempty"`
}

// Trouble is a kind of fault. The node's Status has the details.
type Trouble string

// The kinds of fault.
const (
	TroubleSource      Trouble = "source failing"
	TroubleNodeMissing Trouble = "wrong node name"
	TroubleWrites      Trouble = "writes failing"
	TroubleLock        Trouble = "xtables lock busy"
	TroubleRepair      Trouble = "repairing rules"
	TroubleQuarantine  Trouble = "quarantine"
	TroubleOtherProxy  Trouble = "second proxy"
	TroubleBusyPorts   Trouble = "busy NodePorts"
	TroubleEjected     Trouble = "ejected endpoints"
	TroubleUnprobeable Trouble = "nothing to probe"
	TroubleConflicts   Trouble = "conflicting Services"
	TroubleClosed      Trouble = "closed load balancers"
	TroubleDegraded    Trouble = "kernel lacks a feature"
	TroubleLeftovers   Trouble = "leftover rules"
	TroubleScheduler   Trouble = "scheduler fall-back"
)

// ProgressOf takes no text from the status that an API object or an error could
// have shaped, since the health port has no authentication.
func ProgressOf(s report.Status) Progress {
	p := Progress{
		Version: s.Version, Mode: s.Mode, Dataplane: s.Dataplane, Source: s.Source.Kind,
		Healthy: s.Healthy, Synced: s.Synced, Committed: s.Committed,
	}
	var failing, repairing bool
	for _, f := range s.Families {
		if f.Unavailable == "" {
			p.Families = append(p.Families, f.Name)
		}
		if !f.PendingSince.IsZero() {
			p.PendingSeconds = max(p.PendingSeconds, s.Time.Sub(f.PendingSince).Abs().Seconds())
		}
		failing, repairing = failing || f.Backoff != nil, repairing || f.Repairing
	}
	for trouble, present := range map[Trouble]bool{
		TroubleSource:      s.Source.Error != "",
		TroubleNodeMissing: s.NodeMissing,
		TroubleWrites:      failing,
		TroubleLock:        s.Lock != nil,
		TroubleRepair:      repairing,
		TroubleOtherProxy:  s.OtherProxy != nil,
		TroubleQuarantine:  len(s.Quarantined) > 0,
		TroubleBusyPorts:   len(s.Ports.Busy) > 0,
		TroubleEjected:     len(s.Ejected) > 0,
		TroubleUnprobeable: len(s.Unprobeable) > 0,
		TroubleConflicts:   len(s.Conflicts) > 0,
		TroubleClosed:      len(s.Closed) > 0,
		TroubleDegraded:    len(s.Degraded) > 0,
		TroubleLeftovers:   len(s.Leftovers) > 0,
		TroubleScheduler:   len(s.SchedulerFallbacks) > 0,
	} {
		if present {
			p.Troubles = append(p.Troubles, trouble)
		}
	}
	slices.Sort(p.Troubles)
	for _, e := range s.Ejected {
		if e.Cause == report.DeadAddress && e.Node != "" {
			p.Unreachable = append(p.Unreachable, NodeDigest(e.Node))
		}
	}
	slices.Sort(p.Unreachable)
	p.Unreachable = slices.Compact(p.Unreachable)
	return p
}

// NodeDigest stands for a node's name. It means something only to someone who knows that name.
func NodeDigest(name string) string {
	sum := sha256.Sum256([]byte(name))
	return hex.EncodeToString(sum[:8])
}

// Faults returns what the node itself knows to be wrong. With any, both "sluice status"
// and "kubectl sluice nodes" warn.
func (p Progress) Faults() (faults []string) {
	for _, trouble := range p.Troubles {
		faults = append(faults, string(trouble))
	}
	if p.PendingSeconds > slowWrite.Seconds() {
		faults = append(faults, fmt.Sprintf("a change has waited %.0fs", p.PendingSeconds))
	}
	return faults
}
