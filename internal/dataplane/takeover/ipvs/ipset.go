package ipvs

import (
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"time"

	"github.com/mdlayher/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/sluice/sluice/internal/host/nfnetlink"
	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/plan"
	"github.com/sluice/sluice/pkg/ipfamily"
)

// This file speaks to ipset itself: vishvananda/netlink's functions for it panic
// on an error that is no errno.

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
	version, _ := netlink.MarshalAttributes([]netlink.Attribute{{Type: nl.IPSET_ATTR_PROTOCOL, Data: []byte{nl.IPSET_PROTOCOL}}}) // Its size is fixed.
	return nfnetlink.Request(unix.NFNL_SUBSYS_IPSET, command, unix.AF_INET, flags, version, nfnetlink.String(nl.IPSET_ATTR_SETNAME, name))
}

// unlessNoSet drops the errors for a missing set, and for a kernel without ipset.
func unlessNoSet(err error) error {
	if errors.Is(err, unix.EINVAL) || errors.Is(err, unix.EPROTONOSUPPORT) {
		return nil
	}
	return unlessGone(err)
}

// listedFrontends returns those that kube-proxy served when it last ran.
func listedFrontends(family ipfamily.Family) (map[plan.Frontend]bool, error) {
	listed := map[plan.Frontend]bool{}
	for set, protocol := range frontendSets {
		err := nfnetlink.Query(setRequest(nl.IPSET_CMD_LIST, netlink.Dump, setName(family, set)), func(reply *netlink.AttributeDecoder) {
			inside(reply, nl.IPSET_ATTR_ADT, func(members *netlink.AttributeDecoder) {
				inside(members, nl.IPSET_ATTR_DATA, func(member *netlink.AttributeDecoder) { listed[decodeMember(member, protocol)] = true })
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

// destroySets tries for a few seconds: the kernel lets go of a set some time
// after the last rule that used it was deleted.
func destroySets() error {
	var left []string
	for _, family := range ipfamily.All() {
		for set := range frontendSets {
			left = append(left, setName(family, set))
		}
		for _, set := range otherSets {
			left = append(left, setName(family, set))
		}
	}
	conn, err := nfnetlink.Dial()
	if err != nil {
		return unlessNoSet(err)
	}
	defer conn.Close()
	if wait.ExponentialBackoff(wait.Backoff{Duration: 100 * time.Millisecond, Factor: 2, Steps: 6}, func() (bool, error) {
		tried := left
		left = nil
		for _, name := range tried {
			if _, failure := conn.Execute(setRequest(nl.IPSET_CMD_DESTROY, netlink.Acknowledge, name)); unlessNoSet(failure) != nil {
				left, err = append(left, name), failure
			}
		}
		return len(left) == 0, nil
	}) != nil {
		return fmt.Errorf("destroy the ipsets %s, which other programs' rules may use: %w", strings.Join(left, ", "), err)
	}
	return nil
}
