package plan

// The modes of kube-proxy.
const (
	ModeIPTables = "iptables"
	ModeNFTables = "nftables"
	ModeIPVS     = "ipvs"
)

// Modes lists them.
var Modes = []string{ModeIPTables, ModeNFTables, ModeIPVS}

// Behavior is what a node does because of its mode. Every data plane renders it,
// and none asks for the mode's name.
type Behavior struct {
	Guard   Guard
	Forward Forwarding
	// UsesIPTables says that the mode takes part in the node's iptables firewall.
	// Health-check ports and open connections pass it, and other programs can jump
	// to KUBE-MARK-MASQ.
	UsesIPTables bool
	// DropsInvalid drops forwarded packets that conntrack cannot place, since they
	// would leave untranslated and reset their connection.
	DropsInvalid bool
	// EnablesForwarding turns net.ipv4.ip_forward on.
	EnablesForwarding bool

	// MasqueradesNode hides the node's own address from the endpoints of a ClusterIP.
	MasqueradesNode bool
	// TrustsUnknownClients takes every client for a pod, if there is no Detector
	// and a Local external policy has no endpoint here.
	TrustsUnknownClients bool
	// InternalFallsBack sends a ClusterIP's clients to other nodes, if a Local internal
	// policy has no endpoint here and the port has another frontend too.
	InternalFallsBack bool

	// PrimaryNodePorts makes the Node's primary addresses the default for NodePorts.
	PrimaryNodePorts bool
	// StopsNodePortsAnywhere refuses or drops a NodePort that lacks endpoints on all of
	// the node's addresses, and not only on those that serve NodePorts.
	StopsNodePortsAnywhere bool
	// RollsBackToIPVS says that the kube-proxy of a rollback serves packets
	// untranslated, and refills only some of the filter table's chains.
	RollsBackToIPVS bool
}

// Guard says which addresses of Services refuse connections to their other ports.
type Guard uint8

// The guards.
const (
	GuardNothing Guard = iota
	// GuardClusterIPs also drops what goes to unused addresses of the ServiceCIDRs.
	GuardClusterIPs
	// GuardLocalAddresses makes the addresses of Services local to the node. It then
	// needs no other route to them, and answers ARP for them. Of the node's own
	// listeners, only health-check ports answer there.
	GuardLocalAddresses
)

// Forwarding says which new connections to Services pass the iptables chain FORWARD.
type Forwarding uint8

// The kinds of Forwarding.
const (
	// ForwardNothing leaves all to the node's firewall.
	ForwardNothing Forwarding = iota
	// ForwardMasqueraded accepts those that are masqueraded, at the top of the chain.
	ForwardMasqueraded
	// ForwardServices accepts all, but only at the end of the chain: they pass its
	// policy, and never a network policy's rule.
	ForwardServices
)

// BehaviorOf returns the Behavior of one of the Modes.
func BehaviorOf(mode string) Behavior {
	switch mode {
	case ModeNFTables:
		return Behavior{Guard: GuardClusterIPs, PrimaryNodePorts: true}
	case ModeIPVS:
		return Behavior{
			Guard: GuardLocalAddresses, Forward: ForwardServices, UsesIPTables: true, EnablesForwarding: true,
			MasqueradesNode: true, TrustsUnknownClients: true, InternalFallsBack: true, RollsBackToIPVS: true,
		}
	}
	return Behavior{Forward: ForwardMasqueraded, UsesIPTables: true, DropsInvalid: true, StopsNodePortsAnywhere: true}
}

// MakesAddressesLocal reports whether each guarded address is local to the node.
func (b Behavior) MakesAddressesLocal() bool { return b.Guard == GuardLocalAddresses }

// GuardsClusterIPs reports whether the mode guards ClusterIPs and ServiceCIDRs, and nothing else.
func (b Behavior) GuardsClusterIPs() bool { return b.Guard == GuardClusterIPs }

// MarksNode reports whether the node's connections to a ClusterIP need a rule of
// their own to be masqueraded, since the Detector does not see to that.
func (p Policy) MarksNode() bool {
	return p.MasqueradesNode && !p.MasqueradeAll && (!p.Pods.CanTell() || p.Pods.IsPod(p.NodeIP, ""))
}

// SendsAllToCluster reports whether every client of a Local external policy gets
// the Cluster endpoints, given how many Local ones there are.
func (p Policy) SendsAllToCluster(local int) bool {
	return p.TrustsUnknownClients && !p.Pods.CanTell() && local == 0
}
