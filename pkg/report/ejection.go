package report

import (
	"fmt"
	"net/netip"
	"time"
)

// Ejection is an endpoint that fails its clients or its probes, although the API lists it.
type Ejection struct {
	Service  string         `json:"service"`
	Endpoint netip.AddrPort `json:"endpoint"`
	Place
	Since time.Time     `json:"since,omitzero"`
	Cause EjectionCause `json:"cause,omitempty"`
	// Error is the evidence.
	Error string `json:"error,omitempty"`
	// InUse says that it still gets connections, since the write is yet to come or the Service cannot spare it.
	InUse bool `json:"inUse,omitempty"`
}

// String says who is out of which Service, since when and why.
func (e Ejection) String() string {
	who, state := e.Endpoint.String(), "is out of "+e.Service
	if e.Place != (Place{}) {
		who += " (" + e.Text() + ")"
	}
	if e.InUse {
		state = "is still in use in " + e.Service + ", though it has been failing"
	}
	return fmt.Sprintf("%s %s since %s: %s", who, state, e.Since.UTC().Format(time.TimeOnly+" MST"), e.Error)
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

// EjectionNotes puts into words the first few of the ejections that concern a reader.
func EjectionNotes(all []Ejection, concerns func(service string) bool) (notes []string) {
	const most = 5
	count := 0
	for _, e := range all {
		if !concerns(e.Service) {
			continue
		}
		if count++; count <= most {
			notes = append(notes, e.String())
		}
	}
	if count > most {
		notes = append(notes, fmt.Sprintf("%d more endpoints are ejected; sluice status lists them", count-most))
	}
	return notes
}
