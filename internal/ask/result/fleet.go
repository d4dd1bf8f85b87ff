// Package result holds what "sluice top" and the kubectl plugin print, and what the
// plugin reads from the nodes. The JSON field names are part of the product's interface.
package result

import "github.com/sluice/sluice/pkg/report"

// Fleet is what "kubectl sluice nodes" prints.
type Fleet struct {
	// Nodes has the troubled ones first.
	Nodes []FleetNode `json:"nodes"`
	// Unreachable has the nodes whose pods others have ejected as dead, the worst first.
	Unreachable []UnreachableNode `json:"unreachable,omitempty"`
}

// UnreachableNode is a node with pods that the API calls ready, and that other nodes cannot reach.
type UnreachableNode struct {
	// Name is empty for a node that was not selected.
	Name string `json:"name"`
	// From has the nodes that say so.
	From []string `json:"from"`
}

// The proxies that a node can run.
const (
	ProxySluice   = "sluice"
	ProxyUpstream = "kube-proxy"
)

// NodeHealth sums up a node in a word.
type NodeHealth string

// The states of a node.
const (
	NodeUnreachable NodeHealth = "unreachable"
	NodeNoProxy     NodeHealth = "no proxy"
	NodeUnhealthy   NodeHealth = "unhealthy"
	NodeStarting    NodeHealth = "starting"
	NodeWarning     NodeHealth = "warning"
	NodeHealthy     NodeHealth = "healthy"
	// NodeSkipped is a node that cannot run Sluice, such as a Windows, Fargate or virtual one.
	NodeSkipped NodeHealth = "skipped"
)

// FleetNode is one node, as seen from outside.
type FleetNode struct {
	Name string `json:"name"`
	// Pod is the proxy's, as "namespace/name".
	Pod string `json:"pod,omitempty"`
	// Proxy is ProxySluice or ProxyUpstream, or empty if the node did not answer.
	Proxy string `json:"proxy,omitempty"`
	// Version is what Sluice reports, or else the tag of the pod's image.
	Version   string     `json:"version,omitempty"`
	Dataplane string     `json:"dataplane,omitempty"`
	Health    NodeHealth `json:"health"`
	// Behind is nil if the node publishes no versions.
	Behind *Behind  `json:"behind,omitempty"`
	Notes  []string `json:"notes,omitempty"`
	// Unreachable is as in Progress.
	Unreachable []string `json:"-"`
}

// Behind says how far a node's kernel is behind the API server.
type Behind struct {
	// Objects counts the Services and EndpointSlices that changed after Committed.
	Objects int `json:"objects"`
	// Seconds is the age of the oldest change that the node has and has not written.
	Seconds   float64         `json:"seconds"`
	Committed report.Versions `json:"committed"`
}

// Rollout is what "kubectl sluice wait" prints.
type Rollout struct {
	// Service is "namespace/name".
	Service string `json:"service"`
	Deleted bool   `json:"deleted,omitempty"`
	// ReadyEndpoints counts those of the state that was waited for, in all families.
	ReadyEndpoints int     `json:"readyEndpoints"`
	Seconds        float64 `json:"seconds"`
	// Confirmed counts the nodes that have the state in their kernel.
	Confirmed int `json:"confirmed"`
	// Lagging nodes did not confirm it in time.
	Lagging []Straggler `json:"lagging,omitempty"`
	// Unknown nodes run a proxy that cannot tell.
	Unknown []Straggler `json:"unknown,omitempty"`
	// Skipped nodes were left out on request.
	Skipped []Straggler `json:"skipped,omitempty"`
}

// Straggler is a node that did not confirm a Service's state.
type Straggler struct {
	Node   string `json:"node"`
	Reason string `json:"reason"`
}
