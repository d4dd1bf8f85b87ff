package report

import "net/netip"

// Probe is one TCP connect from the node to an endpoint.
type Probe struct {
	Result ProbeResult `json:"result"`
	// From is the address of the node that it was made from.
	From netip.Addr `json:"from,omitzero"`
	// Seconds is how long the result took.
	Seconds float64 `json:"seconds"`
	// Error adds what the kernel said, such as "no route to host".
	Error string `json:"error,omitempty"`
}

// ProbeResult is what came of a Probe.
type ProbeResult string

// The results. NotDialled is a fault of the node, and says nothing of the endpoint.
const (
	Answered   ProbeResult = "answered"
	Refused    ProbeResult = "refused"
	Silent     ProbeResult = "silent"
	NotDialled ProbeResult = "not-dialled"
)
