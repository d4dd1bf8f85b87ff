package plan

import (
	"net/netip"
	"slices"

	"github.com/sluice/sluice/internal/model"
)

// Client is the source of a connection. It is from outside if it is neither the
// node nor a pod; it is both if the node uses an address of the pods' range.
type Client struct {
	Addr      netip.Addr // unset for a source that no rule names
	Interface string     // on which its packets arrive
	Node      bool       // a process of this node
}

// Connection is a new connection to a frontend.
type Connection struct {
	Frontend Frontend
	// To is the frontend's address, or for a NodePort one of the node's. It is
	// unset for any address on which NodePorts are served.
	To   netip.Addr
	From Client
}

// Action is what becomes of a connection.
type Action uint8

// The actions.
const (
	Ignore  Action = iota // it is no Service's traffic
	Forward               // to one of the endpoints
	Reject                // a reset for TCP, ICMP otherwise
	Drop
)

// Verdict is an Action with its details.
type Verdict struct {
	Action Action
	Reason Reason // for any Action but Forward
	// Endpoints are those that share the connections, sorted.
	Endpoints []netip.AddrPort
	Weights   model.Weights
	// LocalOnly says that a Local traffic policy applies to this client.
	LocalOnly bool
	// Masquerade hides the client behind the node's address. An endpoint that is
	// its own client is masqueraded in any case, or it would answer itself directly.
	Masquerade bool
}

// Reason is a phrase that says why a connection is not forwarded.
type Reason string

// The reasons.
const (
	NoEndpoints      Reason = "no usable endpoints"
	NoLocalEndpoints Reason = "the traffic policy is Local, and this node has no usable endpoint"
	SourceNotAllowed Reason = "the source is outside loadBalancerSourceRanges"
	NotOnThisAddress Reason = "NodePorts are not served on this address"
	NoSuchFrontend   Reason = "no Service has this address and port"
)

// Verdict says what becomes of a connection. It is the specification that every
// data plane follows.
func (p *Plan) Verdict(conn Connection) Verdict {
	claim, ok := p.Winner(conn.Frontend)
	switch n := &p.Node; {
	case !ok || claim.Kind == HealthCheck:
		return Verdict{Action: p.unserved(conn.Frontend), Reason: NoSuchFrontend}
	case claim.Kind == NodePort && conn.To.IsValid() && !n.ServesNodePorts(conn.To):
		return Verdict{Reason: NotOnThisAddress}
	case len(claim.Port.Cluster) == 0:
		return Verdict{Action: Reject, Reason: NoEndpoints}
	case claim.Restricted() && !model.Covers(n.AllowedSources(claim.Resolved), conn.From.Addr):
		return Verdict{Action: Drop, Reason: SourceNotAllowed}
	default:
		return n.forward(claim, conn.From)
	}
}

func (p Policy) forward(claim Claim, from Client) Verdict {
	fromPod := p.Pods.IsPod(from.Addr, from.Interface)
	v := Verdict{Action: Forward, Endpoints: claim.Port.Cluster, Weights: claim.Port.ClusterWeights}
	switch {
	case claim.Kind == ClusterIP:
		// Replies to anyone but a pod might not come back through this node.
		v.LocalOnly, v.Masquerade = claim.LocalPolicy(), p.MasqueradeAll || p.Pods.CanTell() && !fromPod
		v.Masquerade = v.Masquerade || from.Node && p.MarksNode()
	case !claim.LocalPolicy():
		v.Masquerade = true
	case fromPod, from.Node:
		// They are served as if they had gone out to the load balancer, which
		// would have found a node with endpoints.
		v.Masquerade = !fromPod
	default:
		v.LocalOnly = !p.SendsAllToCluster(len(claim.Port.Local))
	}
	if v.LocalOnly {
		v.Endpoints, v.Weights = claim.Port.Local, claim.Port.LocalWeights
		if len(v.Endpoints) == 0 {
			return Verdict{Action: Drop, Reason: NoLocalEndpoints, LocalOnly: true}
		}
	}
	return v
}

// AllowedSources returns who may use the load-balancer addresses of a Service
// that has source ranges. Where such an address is on one of the node's
// interfaces, the node's own connections have it as their source, so it is
// allowed if the node is.
func (p Policy) AllowedSources(r *model.Resolved) []netip.Prefix {
	allowed := slices.Clip(r.SourceRanges)
	if model.Covers(allowed, p.NodeIP) {
		for _, ip := range r.LoadBalancerIPs {
			allowed = append(allowed, netip.PrefixFrom(ip, ip.BitLen()))
		}
	}
	return allowed
}

// UsesCluster reports whether any of a port's frontends leads to its Cluster
// endpoints. Under the Local external policy, pods and the node still go there.
func UsesCluster(r *model.Resolved, p *model.Port) bool {
	return len(p.Cluster) > 0 && (!r.InternalLocal(p) || r.External(p))
}

// UsesLocal is UsesCluster for the Local endpoints.
func UsesLocal(r *model.Resolved, p *model.Port) bool {
	return len(p.Local) > 0 && (r.Service.InternalLocal || r.Service.ExternalLocal && r.External(p))
}

// LosesEndpoints reports whether an endpoint that gets connections under old
// must get none under next. Either may be nil.
func LosesEndpoints(old, next *model.Resolved) bool {
	if old == nil {
		return false
	}
	for i := range old.Ports {
		p := &old.Ports[i]
		var n model.Port
		if found := next.Port(p.ServicePort); found != nil {
			n = *found
		}
		if UsesCluster(old, p) && len(model.Intersect(p.Cluster, n.Cluster)) < len(p.Cluster) ||
			UsesLocal(old, p) && len(model.Intersect(p.Local, n.Local)) < len(p.Local) {
			return true
		}
	}
	return false
}
