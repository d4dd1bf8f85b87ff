package report

import (
	"net/netip"
	"time"
)

// Ejection is an endpoint that fails its clients or its probes, although the API lists it.
type Ejection struct {
	Service  string         `json:"service"`
	Endpoint netip.AddrPort `json:"endpoint"`
	// Pod and Node are as the EndpointSlice names them.
	Pod   string        `json:"pod,omitempty"`
	Node  string        `json:"node,omitempty"`
	Since time.Time     `json:"since,omitzero"`
	Cause EjectionCause `json:"cause,omitempty"`
	// Error is the evidence.
	Error string `json:"error,omitempty"`
	// InUse says that it still gets connections, since the Service cannot spare it.
	InUse bool `json:"inUse,omitempty"`
}

// EjectionCause is what is wrong with an endpoint.
type EjectionCause string

// The causes.
const (
	FailsProbes  EjectionCause = "fails-probes" // the scheduled ones
	DeadAddress  EjectionCause = "dead-address"
	RefusingPort EjectionCause = "refusing-port"
	SilentPort   EjectionCause = "silent-port"
)
