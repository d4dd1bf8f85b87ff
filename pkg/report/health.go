package report

import (
	"time"
)

// Health is the proxy's health at one moment.
type Health struct {
	Families []FamilyHealth
	// NodeEligible is false while the Node is unknown or about to be removed.
	NodeEligible bool
	// Ready is true once the first full state is in the kernel.
	Ready bool
}

// FamilyHealth is the health of one IP family.
type FamilyHealth struct {
	Family      string // "IPv4" or "IPv6"
	LastUpdated time.Time
	Healthy     bool
}

// Healthy reports whether every family is healthy.
func (s Health) Healthy() bool {
	for _, family := range s.Families {
		if !family.Healthy {
			return false
		}
	}
	return true
}
