// Package report holds the answers that a node gives about itself: plain
// values that travel as JSON from the daemon to the command line. The JSON
// field names are part of the product's interface.
package report

import (
	"net/netip"
	"time"
)

// Status is the state of a running proxy at one moment.
type Status struct {
	// Time is when the status was taken. Ages are measured from it.
	Time    time.Time `json:"time"`
	Started time.Time `json:"started,omitzero"`
	Version string    `json:"version,omitempty"`
	Node    string    `json:"node"`
	// NodeMissing is set when the source has no Node of that name.
	NodeMissing bool `json:"nodeMissing,omitempty"`
	// Mode is the mode of kube-proxy that is served: "iptables", "nftables" or "ipvs".
	Mode string `json:"mode,omitempty"`
	// Dataplane is "iptables" or "nftables".
	Dataplane string `json:"dataplane,omitempty"`
	// Scheduler is that of Services that ask for none.
	Scheduler string `json:"scheduler,omitempty"`
	// Backend is "nft" or "legacy" on the iptables data plane, and else "nftables".
	Backend string `json:"backend"`
	// Healthy is what /livez would say.
	Healthy bool `json:"healthy"`
	// Synced is false until the first complete lists have been written.
	Synced bool `json:"synced"`

	// Committed is how far the kernel has followed the API server: it has every
	// change up to these versions, in each family that is served, except those of
	// Services in quarantine.
	Committed Versions `json:"committed,omitzero"`

	Source   Source   `json:"source"`
	Families []Family `json:"families"`
	// Lock is set while a write waits for the xtables lock.
	Lock  *Lock `json:"lock,omitempty"`
	Ports Ports `json:"ports"`

	// Unprobeable has the entries of --probe-services that match no Service with a TCP port.
	Unprobeable []string `json:"unprobeable,omitempty"`

	Ejected     []Ejection   `json:"ejected,omitempty"`
	Quarantined []Quarantine `json:"quarantined,omitempty"`
	Conflicts   []Conflict   `json:"conflicts,omitempty"`
	Closed      []Closed     `json:"closed,omitempty"`
	// Repairs are the most recent ones, oldest first.
	Repairs   []Repair      `json:"repairs,omitempty"`
	Degraded  []Degradation `json:"degraded,omitempty"`
	Leftovers []Leftover    `json:"leftovers,omitempty"`

	OtherProxy         *OtherProxy         `json:"otherProxy,omitempty"`
	Drain              *Drain              `json:"drain,omitempty"`
	SchedulerFallbacks []SchedulerFallback `json:"schedulerFallbacks,omitempty"`
}

// SourceKind says where Services come from.
type SourceKind string

// The sources of Services.
const (
	SourceAPI       SourceKind = "api"
	SourceManifests SourceKind = "manifests"
)

// Source is the state of the API connection or of the manifest files.
type Source struct {
	Kind SourceKind `json:"kind"`
	// Location is the API server's URL or the manifests' path.
	Location string `json:"location"`
	// Via is set while Location does not answer, and says how an API server is reached instead.
	Via string `json:"via,omitempty"`
	// LastContact is the last answer of the API server, or the last good read.
	LastContact time.Time `json:"lastContact,omitzero"`
	// Error is the current failure; it is empty once the source has recovered.
	Error string `json:"error,omitempty"`
	// StaleSince is set with Error. Changes made after it may be missing from the
	// rules. If the source has failed from the start, it is the time of the start.
	StaleSince time.Time `json:"staleSince,omitzero"`
}

// Family is the state of one IP family's rules.
type Family struct {
	// Name is "IPv4" or "IPv6".
	Name string `json:"name"`
	// Unavailable says why the family is not served; the rest is then zero.
	Unavailable string `json:"unavailable,omitempty"`

	Services  int `json:"services"`
	Endpoints int `json:"endpoints"`
	Rules     int `json:"rules"`

	LastWrite *Write `json:"lastWrite,omitempty"`
	// Pending counts the changes not yet written; the oldest came at PendingSince.
	Pending      int       `json:"pending"`
	PendingSince time.Time `json:"pendingSince,omitzero"`
	// Repairing is set from finding another program's change until it is undone.
	Repairing bool `json:"repairing,omitempty"`
	// Backoff is set while writes fail.
	Backoff *Backoff `json:"backoff,omitempty"`
}

// Write is one successful write to the kernel.
type Write struct {
	Time    time.Time `json:"time"`
	Seconds float64   `json:"seconds"`
	Rules   int       `json:"rules"`
}

// Backoff describes a run of failed writes.
type Backoff struct {
	Failures int       `json:"failures"`
	RetryAt  time.Time `json:"retryAt,omitzero"`
	Error    string    `json:"error"`
}

// Lock describes a wait for the xtables lock.
type Lock struct {
	WaitingSince time.Time `json:"waitingSince"`
	// Holder names the process that has the lock, or says why that is unknown.
	Holder string `json:"holder"`
}

// Ports is the state of the held NodePorts.
type Ports struct {
	// Mode is the value of --nodeport-hold.
	Mode string     `json:"mode"`
	Held int        `json:"held"`
	Busy []BusyPort `json:"busy,omitempty"`
	Hit  []HitPort  `json:"hit,omitempty"`
	// Spared ports are not held, on purpose.
	Spared []SparedPort `json:"spared,omitempty"`
}

// BusyPort is a NodePort that could not be held.
type BusyPort struct {
	Port     uint16 `json:"port"`
	Protocol string `json:"protocol"`
	Error    string `json:"error,omitempty"`
}

// SparedPort is a NodePort that is left to its rightful user.
type SparedPort struct {
	Port     uint16 `json:"port"`
	Protocol string `json:"protocol"`
	Reason   string `json:"reason"`
}

// HitPort is a held NodePort that traffic reached, so it passed no rule.
type HitPort struct {
	Port     uint16    `json:"port"`
	Protocol string    `json:"protocol"`
	Hits     uint64    `json:"hits"`
	Last     time.Time `json:"last,omitzero"`
}

// Quarantine is a Service whose rules the kernel rejects.
type Quarantine struct {
	Service string    `json:"service"`
	UID     string    `json:"uid,omitempty"`
	Family  string    `json:"family"`
	Since   time.Time `json:"since,omitzero"`
	Error   string    `json:"error"`
}

// Conflict is an address and port that several Services claim.
type Conflict struct {
	// Frontend is written as explain takes it, such as "192.0.2.1:80/TCP".
	Frontend string   `json:"frontend"`
	Winner   string   `json:"winner"`
	Losers   []string `json:"losers"`
}

// Closed is a load balancer that admits nobody in one IP family, because none of
// its source ranges is of that family.
type Closed struct {
	Service string `json:"service"`
	Family  string `json:"family"`
}

// Repair is a change by another program that was undone.
type Repair struct {
	Time   time.Time `json:"time"`
	Family string    `json:"family"`
	What   string    `json:"what"`
}

// Degradation is a feature that the kernel lacks.
type Degradation struct {
	Family      string `json:"family"`
	Feature     string `json:"feature"`
	Consequence string `json:"consequence"`
}

// Leftover is a set of Service rules that this proxy does not maintain.
type Leftover struct {
	// Where names the place, such as "iptables-legacy (IPv4)".
	Where string `json:"where"`
	// Remedy says how to remove them.
	Remedy string `json:"remedy,omitempty"`
}

// Owner says whose traffic the connections to an address and port are.
type Owner struct {
	// Service is namespace/name.
	Service string `json:"service"`
	// Family is "IPv4" or "IPv6".
	Family string `json:"family"`
	// Address is unset for a NodePort.
	Address netip.Addr `json:"address,omitzero"`
	Port    uint16     `json:"port"`
	// Protocol is "TCP", "UDP" or "SCTP".
	Protocol string `json:"protocol"`
}
