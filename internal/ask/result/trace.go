package result

import (
	"net/netip"
	"time"

	"github.com/sluice/sluice/pkg/report"
)

// Trace is what "sluice trace -o json" prints.
type Trace struct {
	Time   time.Time  `json:"time"`
	Target string     `json:"target"`
	From   netip.Addr `json:"from"`
	// Seconds is for how long new connections were followed.
	Seconds float64 `json:"seconds"`
	// Verdict is that of the first outcome, or NeverArrived if there is none.
	Verdict TraceVerdict `json:"verdict"`
	// Outcomes has the failures first, and among those the commonest.
	Outcomes []Outcome `json:"outcomes"`
	// Notes say what the trace could not see.
	Notes []string `json:"notes,omitempty"`
}

// TraceVerdict says how far a connection got.
type TraceVerdict string

// The verdicts of a trace.
const (
	NeverArrived TraceVerdict = "never-arrived"
	Untracked    TraceVerdict = "untracked"
	Dropped      TraceVerdict = "dropped"
	Unanswered   TraceVerdict = "unanswered"
	Refused      TraceVerdict = "refused"
	Stalled      TraceVerdict = "stalled"
	Answered     TraceVerdict = "answered"
)

// Outcome is what became of some connections that all fared alike.
type Outcome struct {
	Verdict     TraceVerdict `json:"verdict"`
	Connections int          `json:"connections"`
	// Service is namespace/name, unless the address is no Service's.
	Service string `json:"service,omitempty"`
	// To is the address that the client dialled, and Protocol "TCP" or "UDP".
	To       netip.AddrPort `json:"to"`
	Protocol string         `json:"protocol"`
	// Endpoint is where the node sent them, if it did. Local is set if that is on this node.
	Endpoint netip.AddrPort `json:"endpoint,omitzero"`
	Local    bool           `json:"local,omitempty"`
	// Source is the client's address as the endpoint sees it.
	Source netip.Addr `json:"source,omitzero"`
	report.Place
	// Reason adds to the verdict.
	Reason string `json:"reason,omitempty"`
	// Rules has the rule that was the cause. With ByCounters it has those that may have been.
	Rules []TraceRule `json:"rules,omitempty"`
	// ByCounters is set if the rules were not seen to act, but fit the connections and counted packets meanwhile.
	ByCounters bool `json:"byCounters,omitempty"`
}

// TraceRule is a rule, or a chain's policy.
type TraceRule struct {
	// Backend is "iptables-legacy", "iptables-nft" or "nftables". In the last, Table begins with its family.
	Backend string `json:"backend"`
	Table   string `json:"table"`
	Chain   string `json:"chain"`
	Policy  bool   `json:"policy,omitempty"`
	// Index is the position in the chain, from 1. It is 0 if the rule has gone since.
	Index int `json:"index,omitempty"`
	// Handle is as in "nft -a list ruleset".
	Handle uint64 `json:"handle,omitempty"`
	// Text is the rule as iptables-save prints it. On nftables it is the rule's comment.
	Text string `json:"text,omitempty"`
}
