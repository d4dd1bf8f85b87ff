package report

import (
	"net/netip"
	"strings"
)

// Query asks what happens to a new connection.
type Query struct {
	// Target is namespace/name, address:port[/protocol], a NodePort or a chain name.
	Target string `json:"target"`
	// From is the client's address. If it is unset, a source is assumed.
	From netip.Addr `json:"from,omitzero"`
}

// Explanation answers a Query.
type Explanation struct {
	Target string `json:"target"`
	// Backend is as in Status; it is empty for an offline answer.
	Backend string `json:"backend,omitempty"`
	// Frontends has one entry for each frontend that the target names. If it
	// names none, there is one entry with the verdict NotAService.
	Frontends []Frontend `json:"frontends"`
	// Suggestions are targets close to a mistyped one, the best first.
	Suggestions []string `json:"suggestions,omitempty"`
	// Notes concern the whole answer.
	Notes []string `json:"notes,omitempty"`
}

// FrontendKind is the way in which a Service port is exposed.
type FrontendKind string

// The kinds of frontend.
const (
	ClusterIP    FrontendKind = "ClusterIP"
	NodePort     FrontendKind = "NodePort"
	LoadBalancer FrontendKind = "LoadBalancer"
	ExternalIP   FrontendKind = "ExternalIP"
)

// Verdict is what the rules do with a new connection.
type Verdict string

// The verdicts.
const (
	Forwarded   Verdict = "forwarded"
	Rejected    Verdict = "rejected"
	Dropped     Verdict = "dropped"
	NotAService Verdict = "not-a-service"
)

// Frontend is the fate of a connection to one address and port.
type Frontend struct {
	// Service is namespace/name.
	Service  string       `json:"service,omitempty"`
	PortName string       `json:"portName,omitempty"`
	Kind     FrontendKind `json:"kind,omitempty"`
	// Family is "IPv4" or "IPv6".
	Family string `json:"family,omitempty"`
	// Address is unset for a NodePort on any of the node's addresses.
	Address netip.Addr `json:"address,omitzero"`
	Port    uint16     `json:"port,omitempty"`
	// Protocol is "TCP", "UDP" or "SCTP".
	Protocol string `json:"protocol,omitempty"`

	From    Client  `json:"from,omitzero"`
	Verdict Verdict `json:"verdict"`
	// Reason is a phrase that follows the verdict, such as "no ready endpoints".
	Reason string `json:"reason,omitempty"`
	// AffinitySeconds is the ClientIP affinity timeout, or 0 without affinity.
	AffinitySeconds int `json:"affinitySeconds,omitempty"`
	// Scheduler is "random", "round-robin", "source-hash" or "least-connection", for a forwarded connection.
	Scheduler string `json:"scheduler,omitempty"`

	Endpoints []Endpoint `json:"endpoints,omitempty"`
	LeftOut   []LeftOut  `json:"leftOut,omitempty"`
	Notes     []string   `json:"notes,omitempty"`
	// Rules are those on the packet's path, in the order in which it meets them.
	Rules []Rule `json:"rules,omitempty"`
}

// ClientKind is how the rules class a source address.
type ClientKind string

// The kinds of client.
const (
	FromPod     ClientKind = "pod"
	FromNode    ClientKind = "node"
	FromOutside ClientKind = "outside"
)

// Client is the source of the connection.
type Client struct {
	// Address may be unset if the client is assumed.
	Address netip.Addr `json:"address,omitzero"`
	Kind    ClientKind `json:"kind"`
	// Assumed is set when the query named no source of this family.
	Assumed bool `json:"assumed,omitempty"`
}

// Endpoint is a backend that new connections can reach.
type Endpoint struct {
	Address netip.AddrPort `json:"address"`
	Place
	// Share is the fraction of new connections that it gets, from 0 to 1.
	Share float64 `json:"share"`
	// Why names what the Share follows from, such as "weight 3, slow start at 40%". It is empty for a plain one.
	Why string `json:"why,omitempty"`
	// Open is the number of its connections through this node, under least-connection.
	Open int `json:"open,omitempty"`
	// Masquerade is set if it sees the node's address in place of the client's.
	Masquerade bool `json:"masquerade"`
	// Local is set if it runs on this node.
	Local bool `json:"local,omitempty"`
	// Terminating is set if it is used only because no endpoint is ready.
	Terminating bool `json:"terminating,omitempty"`
	// Probe is set by "sluice explain --probe".
	Probe Probe `json:"probe,omitzero"`
}

// LeftOut is an endpoint that gets no new connections.
type LeftOut struct {
	Address netip.AddrPort `json:"address"`
	Place
	Reason Exclusion `json:"reason"`
}

// Place says what has an endpoint's address, as its EndpointSlice names it.
type Place struct {
	Pod  string `json:"pod,omitempty"`
	Node string `json:"node,omitempty"`
}

// Text returns such as "web-1 on worker-7".
func (p Place) Text() string {
	if p.Node == "" {
		return p.Pod
	}
	return strings.TrimSpace(p.Pod + " on " + p.Node)
}

// Exclusion is the reason why an endpoint is left out.
type Exclusion string

// The reasons for leaving an endpoint out.
const (
	NotReady       Exclusion = "not ready"
	Terminating    Exclusion = "terminating"
	OtherZone      Exclusion = "other zone"
	OtherNode      Exclusion = "hinted for another node"
	NotLocal       Exclusion = "not local"
	Ejected        Exclusion = "ejected"
	ZeroWeight     Exclusion = "weight 0"
	EarlierService Exclusion = "slice of an earlier Service"
)

// Rule is one rule. On nftables it may also be the element of a map, with "@" and
// the map's name as its Chain.
type Rule struct {
	Table string `json:"table"`
	Chain string `json:"chain"`
	// Index is the position in the chain, from 1 as in iptables --line-numbers.
	Index int `json:"index"`
	// Text is the rule as iptables-save prints it, without "-A CHAIN ", or as nft reads it.
	Text string `json:"text"`
	// Counters is nil if they were not read, or the kernel lacks the rule.
	Counters *Counters `json:"counters,omitempty"`
}

// Counters says what a rule has matched since it was last written. In the nat
// table only the first packet of each connection counts.
type Counters struct {
	Packets uint64 `json:"packets"`
	Bytes   uint64 `json:"bytes"`
}
