// Package rules turns resolved Services into iptables chains. It is pure: it
// runs nothing, and the same Services give the same text in any order.
//
// Rules are spelled as iptables-save prints them, so that they can be compared
// with the kernel's as text.
package rules

import (
	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/plan"
)

// Options is everything besides the Services that shapes one family's rules.
type Options struct {
	plan.Policy
	// Liberal says that nf_conntrack_tcp_be_liberal is on. Invalid packets are then left alone.
	Liberal bool
	// CatchAll ends each list of endpoints with a second unconditional rule, so
	// that any one endpoint can be withdrawn by deleting its rules.
	CatchAll bool
	// Accounting counts packets in the nfacct objects InvalidCounter and
	// LocalhostCounter, which must exist.
	Accounting bool
	// ClientSets keeps the clients of Services with affinity in ipsets too, which
	// must exist: see Ruleset.ChangedSets.
	ClientSets bool
	Lacks      Lacks

	shift model.Turn // of the Service that is rendered: see turns
}

// The nfacct objects, under kube-proxy's names.
const (
	InvalidCounter   = "ct_state_invalid_dropped_pkts"
	LocalhostCounter = "localhost_nps_accepted_pkts"
)

// count returns the match that counts packets in an nfacct object.
func (o Options) count(counter string) string {
	if !o.Accounting {
		return ""
	}
	return "-m nfacct --nfacct-name  " + counter + " " // iptables-save prints two spaces.
}

// Lacks names the kernel features that the rules must do without.
type Lacks struct{ Recent, Statistic, Comment, RandomFully, Mangle, BPF, Multiport, Cluster, IPSet, Labels bool }

// podMatch returns the test for "from a pod", which is empty if all traffic is.
func (o Options) podMatch() (match string, ok bool) {
	d := o.Pods
	switch {
	case d.Interface != "":
		return "-i " + d.Interface + " ", true
	case d.Prefix.Bits() > 0:
		return "-s " + d.Prefix.String() + " ", true
	}
	return "", d.Prefix.IsValid()
}
