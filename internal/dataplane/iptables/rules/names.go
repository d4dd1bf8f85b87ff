package rules

import (
	"crypto/sha256"
	"encoding/base32"
	"net/netip"
	"strings"

	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/pkg/iptrestore"
)

// The tables.
const (
	NAT    = "nat"
	Filter = "filter"
	Mangle = "mangle"
)

// The top-level chains are kube-proxy's, so that either proxy takes over from
// the other by refilling them.
const (
	Services         = "KUBE-SERVICES"
	NodePorts        = "KUBE-NODEPORTS"
	externalServices = "KUBE-EXTERNAL-SERVICES"
	proxyFirewall    = "KUBE-PROXY-FIREWALL"
	forward          = "KUBE-FORWARD"
	Postrouting      = "KUBE-POSTROUTING"
	markMasq         = "KUBE-MARK-MASQ"
	canary           = "KUBE-PROXY-CANARY"
	kubeletFirewall  = "KUBE-FIREWALL"
)

// Every other nat chain has one of the five prefixes that kube-proxy collects
// after a rollback. The kinds that it does not have continue with a digit that
// is not in base32, and so cannot collide with its hashes.
const (
	ClusterPrefix  = "KUBE-SVC-"
	LocalPrefix    = "KUBE-SVL-"
	externalPrefix = "KUBE-EXT-"
	firewallPrefix = "KUBE-FW-"
	endpointPrefix = "KUBE-SEP-"

	TreePrefix    = ClusterPrefix + "0"
	bucketPrefix  = ClusterPrefix + "8"
	drawPrefix    = endpointPrefix + "0"
	hairpinPrefix = endpointPrefix + "9"
	filterPrefix  = "SLUICE-"
	// stoppedNodePorts has the root of filterNodePorts, unless that applies on every address.
	stoppedNodePorts = filterPrefix + "0NODEPORTS"
	// accepted is a chain, and starts the names of all that a Firewall has below its roots.
	accepted = filterPrefix + "ACCEPT"
)

// Owned returns the chains that belong to the proxy, for iptrestore.Config.
func Owned(o Options) map[string][]string {
	owned := map[string][]string{
		Filter: {
			canary, Services, externalServices, NodePorts, proxyFirewall, forward,
			// "1" starts a helper chain of an earlier release.
			filterPrefix + "0*", filterPrefix + "1*", accepted + "*",
		},
		NAT: {
			canary, Services, NodePorts, Postrouting, markMasq,
			ClusterPrefix + "*", LocalPrefix + "*", externalPrefix + "*", firewallPrefix + "*", endpointPrefix + "*",
		},
	}
	if !o.Lacks.Mangle {
		owned[Mangle] = []string{canary}
	}
	if o.LocalhostNodePorts { // Otherwise it is the kubelet's alone.
		owned[Filter] = append(owned[Filter], kubeletFirewall)
	}
	return owned
}

func nat(name string) iptrestore.Chain    { return iptrestore.Chain{Table: NAT, Name: name} }
func filter(name string) iptrestore.Chain { return iptrestore.Chain{Table: Filter, Name: name} }

func hash(text string) string {
	sum := sha256.Sum256([]byte(text))
	return base32.StdEncoding.EncodeToString(sum[:10])
}

// portName returns "namespace/name:port", or "namespace/name" for an unnamed port.
func portName(service model.Name, port model.ServicePort) string {
	if port.Name == "" {
		return service.String()
	}
	return service.String() + ":" + port.Name
}

// portID is the text that kube-proxy hashes into a port's chain names.
func portID(service model.Name, port model.ServicePort) string {
	return portName(service, port) + port.Protocol.String()
}

// AffinityList returns the name of an endpoint's list of recent clients. It is
// the name of kube-proxy's chain for that endpoint, so affinity survives a swap.
func AffinityList(service model.Name, port model.ServicePort, endpoint netip.AddrPort) string {
	return endpointPrefix + hash(portID(service, port)+endpoint.String())
}

// comment returns a comment match. Names come from API objects, and iptables
// has no reliable escapes, so anything unusual becomes "_". Every comment has a
// space, which makes iptables-save quote it.
func (o Options) comment(subject, what string) string {
	const maxSubject = 200 // The kernel takes 255 bytes in all.
	if o.Lacks.Comment {
		return ""
	}
	subject = strings.Map(func(r rune) rune {
		if 'a' <= r && r <= 'z' || 'A' <= r && r <= 'Z' || '0' <= r && r <= '9' || strings.ContainsRune("-./:", r) {
			return r
		}
		return '_'
	}, subject)
	return `-m comment --comment "` + subject[:min(len(subject), maxSubject)] + " " + what + `" `
}

// host returns an address with its full prefix length.
func host(addr netip.Addr) string { return netip.PrefixFrom(addr, addr.BitLen()).String() }
