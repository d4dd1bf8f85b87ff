package ipvs

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"github.com/mdlayher/netlink"
	"github.com/vishvananda/netlink/nl"

	"github.com/sluice/sluice/internal/host/ipset"
	"github.com/sluice/sluice/internal/host/nfnetlink"
	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/plan"
	"github.com/sluice/sluice/pkg/ipfamily"
)

// frontendSets are kube-proxy's ipsets of frontends that can have one of the
// node's addresses. Those of bare ports have their protocol here.
var frontendSets = map[string]model.Protocol{
	"NODE-PORT-TCP": model.TCP, "NODE-PORT-UDP": model.UDP, "NODE-PORT-SCTP-HASH": 0,
	"EXTERNAL-IP": 0, "EXTERNAL-IP-LOCAL": 0, "LOAD-BALANCER": 0,
}

// otherSets are the rest of kube-proxy's.
var otherSets = strings.Fields(`CLUSTER-IP HEALTH-CHECK-NODE-PORT IPVS-IPS LOOP-BACK
	LOAD-BALANCER-FW LOAD-BALANCER-LOCAL LOAD-BALANCER-SOURCE-CIDR LOAD-BALANCER-SOURCE-IP
	NODE-PORT-LOCAL-TCP NODE-PORT-LOCAL-UDP NODE-PORT-LOCAL-SCTP-HASH`)

func setName(family ipfamily.Family, set string) string {
	const maxLength = 31
	name := "KUBE-" + set
	if family == ipfamily.IPv6 {
		name = "KUBE-6-" + set
	}
	return name[:min(len(name), maxLength)]
}

func setRequest(command uint8, flags netlink.HeaderFlags, name string) netlink.Message {
	return ipset.Request(command, flags, ipset.Named(name))
}

// unlessNoSet drops the errors for a missing set, and for a kernel without ipset.
func unlessNoSet(err error) error {
	if nfnetlink.Absent(err) {
		return nil
	}
	return unlessGone(err)
}

// listedFrontends returns those that kube-proxy served when it last ran.
func listedFrontends(family ipfamily.Family) (map[plan.Frontend]bool, error) {
	listed := map[plan.Frontend]bool{}
	for set, protocol := range frontendSets {
		err := nfnetlink.Query(setRequest(nl.IPSET_CMD_LIST, netlink.Dump, setName(family, set)),
			func(reply *netlink.AttributeDecoder) {
				inside(reply, nl.IPSET_ATTR_ADT, func(members *netlink.AttributeDecoder) {
					inside(members, nl.IPSET_ATTR_DATA, func(member *netlink.AttributeDecoder) {
						listed[decodeMember(member, protocol)] = true
					})
				})
			})
		if unlessNoSet(err) != nil {
			return nil, fmt.Errorf("list the ipset %s: %w", setName(family, set), err)
		}
	}
	return listed, nil
}

// inside calls visit with the contents of each attribute of one type.
func inside(d *netlink.AttributeDecoder, attribute uint16, visit func(*netlink.AttributeDecoder)) {
	for d.Next() {
		if d.Type() == attribute {
			d.Nested(func(inner *netlink.AttributeDecoder) error {
				visit(inner)
				return nil
			})
		}
	}
}

func decodeMember(d *netlink.AttributeDecoder, protocol model.Protocol) plan.Frontend {
	f := plan.Frontend{Protocol: protocol}
	for d.Next() {
		switch d.Type() {
		case nl.IPSET_ATTR_PORT:
			f.Port = d.Uint16()
		case nl.IPSET_ATTR_PROTO:
			f.Protocol = model.Protocol(d.Uint8())
		case nl.IPSET_ATTR_IP:
			d.Nested(func(ip *netlink.AttributeDecoder) error {
				if ip.Next() {
					f.Addr, _ = netip.AddrFromSlice(ip.Bytes())
				}
				return nil
			})
		}
	}
	return f
}

// destroySets destroys kube-proxy's.
func destroySets() error {
	names := map[string]bool{}
	for _, family := range ipfamily.All() {
		for _, set := range slices.AppendSeq(slices.Clone(otherSets), maps.Keys(frontendSets)) {
			names[setName(family, set)] = true
		}
	}
	return ipset.Destroy(func(name string) bool { return names[name] })
}
