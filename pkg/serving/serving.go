// Package serving has the settings that decide what a node does with Service
// traffic. They are part of proxier.Config.
package serving

import "net/netip"

// Options are those settings. Fields that kube-proxy also has mean the same.
type Options struct {
	NodeName string
	// BindAddress, if it is a specific address, replaces the Node's address of
	// its family. That family must work; the default is IPv4.
	BindAddress netip.Addr
	// Mode is the mode of kube-proxy to stand in for: iptables, nftables or ipvs.
	// Empty is iptables, but allows nftables on a node that has nothing else. It
	// does not change the other fields' defaults.
	Mode string
	// Scheduler is random (the default), round-robin, source-hash or least-connection,
	// for Services without the annotation sluice/scheduler.
	Scheduler string

	// DetectLocalMode is ClusterCIDR (the default), NodeCIDR, BridgeInterface
	// or InterfaceNamePrefix.
	DetectLocalMode        string
	ClusterCIDRs           []netip.Prefix
	PodBridgeInterface     string
	PodInterfaceNamePrefix string

	// NodePortAddresses has CIDRs and the keywords primary, localhost and all.
	// A family without an entry is served on all of its addresses. primary is an
	// entry of both families, and stands for the address that the Node last listed.
	NodePortAddresses  []string
	LocalhostNodePorts bool
	MasqueradeAll      bool
	// MasqueradeBit 0 is a bit like any other. kube-proxy's is 14.
	MasqueradeBit     int
	IgnoreExternalIPs bool
}
