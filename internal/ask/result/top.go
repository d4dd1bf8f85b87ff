package result

import (
	"net/netip"
	"time"
)

// Top is what "sluice top -o json" prints.
type Top struct {
	Time time.Time `json:"time"`
	// Seconds is for how long connections have been counted.
	Seconds float64 `json:"seconds"`
	// Services has those with any traffic, the busiest first, or else the one that was named.
	Services []Traffic `json:"services"`
	// Endpoints are those of the Service that was named.
	Endpoints []Traffic `json:"endpoints,omitempty"`
	// Notes say what the counts miss.
	Notes []string `json:"notes,omitempty"`
}

// Traffic is the connections through this node to a Service, or to one of its endpoints.
type Traffic struct {
	Service  string         `json:"service"`
	Endpoint netip.AddrPort `json:"endpoint,omitzero"`
	// New counts the connections that were sent to an endpoint, and NewPerSecond
	// is their rate in the last interval.
	New          uint64  `json:"new"`
	NewPerSecond float64 `json:"newPerSecond"`
	// Open and Unanswered are the flows that exist now, with and without a reply.
	Open       uint64 `json:"open"`
	Unanswered uint64 `json:"unanswered"`
	// Refused counts the connections that an endpoint refused, or the node for want of one.
	Refused uint64 `json:"refused"`
}
