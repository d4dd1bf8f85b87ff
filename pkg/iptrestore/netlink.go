package iptrestore

import (
	"fmt"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"github.com/sluice/sluice/internal/host/nfnetlink"
)

// This file asks nf_tables the three things that iptables-nft cannot answer
// cheaply, or at all once a native nft rule is in the table.

// nftQuery sends one request, and calls visit with each reply's attributes.
func (k *Kernel) nftQuery(operation uint8, flags netlink.HeaderFlags, attrs [][]byte, visit func(*netlink.AttributeDecoder)) error {
	if err := nfnetlink.Query(nfnetlink.Request(unix.NFNL_SUBSYS_NFTABLES, operation, nfnetlink.Protocol(k.family), flags, attrs...), visit); err != nil {
		return fmt.Errorf("ask nf_tables: %w", err)
	}
	return nil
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
	attrs := [][]byte{nfnetlink.String(unix.NFTA_CHAIN_TABLE, table)}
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
	attrs := [][]byte{nfnetlink.String(unix.NFTA_RULE_TABLE, chain.Table), nfnetlink.String(unix.NFTA_RULE_CHAIN, chain.Name)}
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
