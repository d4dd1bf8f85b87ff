package report

import (
	"fmt"
	"time"
)

// OtherProxy is a second Service proxy at work on the node.
type OtherProxy struct {
	// Name is "kube-proxy" or "another Sluice".
	Name string `json:"name"`
	// Mode is its proxy mode, if it told.
	Mode string `json:"mode,omitempty"`
	// Evidence is a phrase that says how it was noticed.
	Evidence string    `json:"evidence"`
	Since    time.Time `json:"since,omitzero"`
	// Waiting is set while this proxy writes nothing because of it.
	Waiting bool `json:"waiting"`
}

func (o OtherProxy) String() string {
	if o.Mode == "" {
		return fmt.Sprintf("%s (%s)", o.Name, o.Evidence)
	}
	return fmt.Sprintf("%s in %s mode (%s)", o.Name, o.Mode, o.Evidence)
}

// Drain is what is left of kube-proxy's ipvs mode. It carries the connections
// that were open at the takeover, and gets no new ones.
type Drain struct {
	Since time.Time `json:"since"`
	// Until is when the rest is removed, open or not.
	Until           time.Time `json:"until"`
	VirtualServices int       `json:"virtualServices"`
	Connections     int       `json:"connections"`
	// Addresses counts those on kube-ipvs0.
	Addresses int `json:"addresses"`
}

// SchedulerFallback is a wish for a scheduler, a slow start or a weight that is not met.
type SchedulerFallback struct {
	// Service is namespace/name, or empty for the node's default.
	Service string `json:"service,omitempty"`
	// Annotation is empty for a scheduler. Slice names the EndpointSlice, if the annotation is on one.
	Annotation string `json:"annotation,omitempty"`
	Slice      string `json:"slice,omitempty"`
	Asked      string `json:"asked"`
	Used       string `json:"used"`
	Reason     string `json:"reason"`
}

func (f SchedulerFallback) String() string {
	subject := "the scheduler"
	if f.Annotation != "" {
		subject = f.Annotation
	}
	if f.Slice != "" {
		subject += " of slice " + f.Slice
	}
	return fmt.Sprintf("%s is %s, not %q: %s", subject, f.Used, f.Asked, f.Reason)
}
