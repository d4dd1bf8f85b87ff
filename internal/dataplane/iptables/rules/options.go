// Package rules turns resolved Services into iptables chains. It is pure: it
// runs nothing, and the same Services give the same text in any order.
//
// Rules are spelled as iptables-save prints them, so that they can be compared
// with the kernel's as text.
package rules

import (
	"net/netip"

	"github.com/sluice/sluice/pkg/ipfamily"
)

// Options is everything besides the Services that shapes one family's rules.
type Options struct {
	Family        ipfamily.Family
	MasqueradeAll bool
	MasqueradeBit int
	Pods          Detector
	NodeIP        netip.Addr
	// LocalhostNodePorts serves NodePorts on 127.0.0.0/8, and guards that range.
	LocalhostNodePorts bool
	// DropInvalid drops forwarded packets that conntrack cannot place, since
	// they would leave untranslated and reset their connection.
	DropInvalid bool
	// Spare ends each list of endpoints with a second unconditional rule, so
	// that any one endpoint can be withdrawn by deleting its rules.
	Spare bool
	// Accounting counts packets in the nfacct objects InvalidCounter and
	// LocalhostCounter, which must exist.
	Accounting bool
	Lacks      Lacks
}

// The nfacct objects, under kube-proxy's names.
const (
	InvalidCounter   = "ct_state_invalid_dropped_pkts"
	LocalhostCounter = "localhost_nps_accepted_pkts"
)

// Lacks names the kernel features that the rules must do without.
type Lacks struct{ Recent, Statistic, Comment, RandomFully, Mangle bool }

// Detector tells traffic from pods, by its source or by the interface that it
// came in on. The zero Detector cannot tell.
type Detector struct {
	Prefix    netip.Prefix
	Interface string // a name, or a prefix followed by "+"
}

// match returns the test for "from a pod", which is empty if all traffic is.
func (d Detector) match() (match string, ok bool) {
	switch {
	case d.Interface != "":
		return "-i " + d.Interface + " ", true
	case d.Prefix.Bits() > 0:
		return "-s " + d.Prefix.String() + " ", true
	}
	return "", d.Prefix.IsValid()
}

// NodePortAddresses says on which of the node's addresses NodePorts are served.
type NodePortAddresses struct {
	All  bool
	Only []netip.Addr
}
