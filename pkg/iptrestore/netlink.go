package iptrestore

import (
	"encoding/binary"
	"errors"
	"fmt"
	"slices"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// This file asks nf_tables the three things that iptables-nft cannot answer
// cheaply, or at all once a native nft rule is in the table.

// nftQuery sends one request, and calls visit with each reply's attributes.
func (k *Kernel) nftQuery(message int, flags netlink.HeaderFlags, attrs []netlink.Attribute, visit func(*netlink.AttributeDecoder)) error {
	data, err := netlink.MarshalAttributes(attrs)
	if err != nil {
		return err
	}
	header := []byte{unix.NFPROTO_IPV4, unix.NFNETLINK_V0, 0, 0}
	if k.family == IPv6 {
		header[0] = unix.NFPROTO_IPV6
	}
	replies, err := k.nftExecute(netlink.Message{
		Header: netlink.Header{Type: netlink.HeaderType(unix.NFNL_SUBSYS_NFTABLES<<8 | message), Flags: netlink.Request | flags},
		Data:   append(header, data...),
	})
	if err != nil {
		return fmt.Errorf("ask nf_tables: %w", err)
	}
	for _, reply := range replies {
		if len(reply.Data) <= len(header) {
			continue
		}
		d, err := netlink.NewAttributeDecoder(reply.Data[len(header):])
		if err != nil {
			return err
		}
		d.ByteOrder = binary.BigEndian
		if visit(d); d.Err() != nil {
			return d.Err()
		}
	}
	return nil
}

// nftExecute repeats a dump that a commit interrupted: that may miss entries.
func (k *Kernel) nftExecute(request netlink.Message) ([]netlink.Message, error) {
	conn, err := netlink.Dial(unix.NETLINK_NETFILTER, nil)
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	for range 10 {
		replies, err := conn.Execute(request)
		if err != nil || !slices.ContainsFunc(replies, func(m netlink.Message) bool { return m.Header.Flags&netlink.DumpInterrupted != 0 }) {
			return replies, err
		}
	}
	return nil, errors.New("the ruleset keeps changing while it is read")
}

// nftGeneration returns a number that changes with every commit by anyone.
func (k *Kernel) nftGeneration() (generation uint32, err error) {
	err = k.nftQuery(unix.NFT_MSG_GETGEN, 0, nil, func(d *netlink.AttributeDecoder) {
		each(d, func() { generation = d.Uint32() }, unix.NFTA_GEN_ID)
	})
	return generation, err
}

func (k *Kernel) nftChains(table string) (names []string, err error) {
	// Kernels before 6.4 ignore the filter.
	attrs := []netlink.Attribute{stringAttribute(unix.NFTA_CHAIN_TABLE, table)}
	err = k.nftQuery(unix.NFT_MSG_GETCHAIN, netlink.Dump, attrs, func(d *netlink.AttributeDecoder) {
		var inTable, name string
		for d.Next() {
			switch d.Type() {
			case unix.NFTA_CHAIN_TABLE:
				inTable = d.String()
			case unix.NFTA_CHAIN_NAME:
				name = d.String()
			}
		}
		if inTable == table {
			names = append(names, name)
		}
	})
	return names, err
}

// nftJumpTargets returns the chains that a chain's rules jump to.
func (k *Kernel) nftJumpTargets(chain Chain) (targets []string, err error) {
	attrs := []netlink.Attribute{stringAttribute(unix.NFTA_RULE_TABLE, chain.Table), stringAttribute(unix.NFTA_RULE_CHAIN, chain.Name)}
	err = k.nftQuery(unix.NFT_MSG_GETRULE, netlink.Dump, attrs, func(rule *netlink.AttributeDecoder) {
		nested(rule, func(expr *netlink.AttributeDecoder) {
			if !expr.Next() || expr.Type() != unix.NFTA_EXPR_NAME || expr.String() != "immediate" {
				return
			}
			nested(expr, func(verdict *netlink.AttributeDecoder) {
				each(verdict, func() { targets = append(targets, verdict.String()) }, unix.NFTA_VERDICT_CHAIN)
			}, unix.NFTA_EXPR_DATA, unix.NFTA_IMMEDIATE_DATA, unix.NFTA_DATA_VERDICT)
		}, unix.NFTA_RULE_EXPRESSIONS, unix.NFTA_LIST_ELEM)
	})
	return targets, err
}

// each calls visit with d on every attribute of one type.
func each(d *netlink.AttributeDecoder, visit func(), attribute uint16) {
	for d.Next() {
		if d.Type() == attribute {
			visit()
		}
	}
}

// nested calls visit with the contents of each attribute at the end of path.
func nested(d *netlink.AttributeDecoder, visit func(*netlink.AttributeDecoder), path ...uint16) {
	if len(path) == 0 {
		visit(d)
		return
	}
	each(d, func() {
		d.Nested(func(inner *netlink.AttributeDecoder) error {
			nested(inner, visit, path[1:]...)
			return nil
		})
	}, path[0])
}

func stringAttribute(attribute uint16, value string) netlink.Attribute {
	return netlink.Attribute{Type: attribute, Data: append([]byte(value), 0)}
}
