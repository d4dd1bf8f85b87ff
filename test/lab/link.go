package lab

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// AddAddress gives a link an address.
func (ns *Namespace) AddAddress(link string, addr netip.Prefix) error {
	return ns.withLink(link, func(l netlink.Link) error {
		return ns.Netlink.AddrAdd(l, &netlink.Addr{IPNet: ipNet(addr), Flags: unix.IFA_F_NODAD})
	})
}

// Route sends a prefix through a neighbour, replacing any such route.
func (ns *Namespace) Route(to netip.Prefix, via netip.Addr) error {
	if err := ns.Netlink.RouteReplace(&netlink.Route{Dst: ipNet(to), Gw: via.AsSlice()}); err != nil {
		return fmt.Errorf("%s: route %s via %s: %w", ns.Name, to, via, err)
	}
	return nil
}

// AnswerFor makes every address of a prefix local, so that one namespace can
// stand in for any number of endpoints or clients.
func (ns *Namespace) AnswerFor(prefix netip.Prefix) error {
	return ns.withLink("lo", func(lo netlink.Link) error {
		return ns.Netlink.RouteReplace(&netlink.Route{
			Dst: ipNet(prefix), LinkIndex: lo.Attrs().Index,
			Type: unix.RTN_LOCAL, Table: unix.RT_TABLE_LOCAL, Scope: netlink.SCOPE_HOST,
		})
	})
}

func (ns *Namespace) withLink(name string, f func(netlink.Link) error) error {
	link, err := ns.Netlink.LinkByName(name)
	if err == nil {
		err = f(link)
	}
	if err != nil {
		return fmt.Errorf("%s: link %s: %w", ns.Name, name, err)
	}
	return nil
}

func (ns *Namespace) linkUp(name string) error {
	return ns.withLink(name, ns.Netlink.LinkSetUp)
}

// awaitCarrier waits until a link passes packets, which the kernel may put off
// for up to a second.
func (ns *Namespace) awaitCarrier(name string) error {
	return Eventually(context.Background(), 30*time.Second, func() error {
		return ns.withLink(name, func(l netlink.Link) error {
			if state := l.Attrs().OperState; state != netlink.OperUp {
				return fmt.Errorf("state is %s", state)
			}
			return nil
		})
	})
}

// linkAttrs fixes the hardware address, which a bridge would otherwise take
// from its ports and udev might replace.
func linkAttrs(name string) netlink.LinkAttrs {
	attrs := netlink.NewLinkAttrs()
	attrs.Name = name
	attrs.HardwareAddr = make(net.HardwareAddr, 6)
	_, _ = rand.Read(attrs.HardwareAddr) // It never fails.
	attrs.HardwareAddr[0] = 2
	return attrs
}

// A port is one namespace's link.
type port struct {
	ns   *Namespace
	link string
}

func (p port) addBridge() error {
	if err := p.ns.Netlink.LinkAdd(&netlink.Bridge{LinkAttrs: linkAttrs(p.link)}); err != nil {
		return fmt.Errorf("%s: add bridge %s: %w", p.ns.Name, p.link, err)
	}
	return p.ns.linkUp(p.link)
}

// connect joins p and peer with a veth pair.
func (p port) connect(peer port) error {
	veth := netlink.NewVeth(linkAttrs(p.link))
	veth.PeerName, veth.PeerNamespace = peer.link, netlink.NsFd(peer.ns.handle)
	if err := p.ns.Netlink.LinkAdd(veth); err != nil {
		return fmt.Errorf("connect %s to %s: %w", p.ns.Name, peer.ns.Name, err)
	}
	if err := errors.Join(p.ns.linkUp(p.link), peer.ns.linkUp(peer.link)); err != nil {
		return err
	}
	return errors.Join(p.ns.awaitCarrier(p.link), peer.ns.awaitCarrier(peer.link))
}

// plug connects peer to the bridge p, through a new bridge port.
func (p port) plug(name string, peer port, hairpin bool) error {
	if err := (port{p.ns, name}).connect(peer); err != nil {
		return err
	}
	err := p.ns.withLink(p.link, func(bridge netlink.Link) error {
		return p.ns.withLink(name, func(l netlink.Link) error {
			return errors.Join(p.ns.Netlink.LinkSetMaster(l, bridge), p.ns.Netlink.LinkSetHairpin(l, hairpin))
		})
	})
	if err != nil {
		return err
	}
	return p.ns.awaitCarrier(p.link)
}

// know tells p for good that addr is at peer. Learned neighbours would count
// against a limit that the whole machine shares, and can delay first packets.
func (p port) know(addr netip.Addr, peer port) error {
	return peer.ns.withLink(peer.link, func(theirs netlink.Link) error {
		return p.ns.withLink(p.link, func(ours netlink.Link) error {
			index := ours.Attrs().Index
			return errors.Join(
				p.ns.Netlink.NeighSet(&netlink.Neigh{
					LinkIndex: index, State: netlink.NUD_PERMANENT,
					IP: addr.AsSlice(), HardwareAddr: theirs.Attrs().HardwareAddr,
				}),
				p.ns.Netlink.RouteReplace(&netlink.Route{
					LinkIndex: index, Dst: ipNet(hostPrefix(addr)), Scope: netlink.SCOPE_LINK,
				}),
			)
		})
	})
}

// assign gives the link single addresses, with no subnet.
func (p port) assign(ips IPs) error {
	var errs []error
	for _, addr := range ips {
		errs = append(errs, p.ns.AddAddress(p.link, hostPrefix(addr)))
	}
	return errors.Join(errs...)
}

// introduce makes two ports on one segment each other's neighbours.
func introduce(a port, aIPs IPs, b port, bIPs IPs) error {
	var errs []error
	for family := range aIPs {
		errs = append(errs, a.know(bIPs[family], b), b.know(aIPs[family], a))
	}
	return errors.Join(errs...)
}

func (ns *Namespace) defaultRoutes(via IPs) error {
	var errs []error
	for _, addr := range via {
		errs = append(errs, ns.Route(everything(addr), addr))
	}
	return errors.Join(errs...)
}

func ipNet(p netip.Prefix) *net.IPNet {
	return &net.IPNet{IP: p.Addr().AsSlice(), Mask: net.CIDRMask(p.Bits(), p.Addr().BitLen())}
}
