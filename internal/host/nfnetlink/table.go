package nfnetlink

import (
	"errors"
	"fmt"
	"slices"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"github.com/sluice/sluice/pkg/ipfamily"
)

// Table names a table of nf_tables.
type Table struct {
	Protocol uint8
	Name     string
}

// TableOf returns a table of one family.
func TableOf(family ipfamily.Family, name string) Table { return Table{Protocol(family), name} }

// Request returns one about the table. In all kinds of message, the first attribute is its name.
func (t Table) Request(operation uint8, flags uint16, attributes ...[]byte) netlink.Message {
	return Request(unix.NFNL_SUBSYS_NFTABLES, operation, t.Protocol, flags,
		String(unix.NFTA_TABLE_NAME, t.Name), slices.Concat(attributes...))
}

// Rules returns the list of expressions of each rule in a chain.
func (t Table) Rules(chain string) (rules []Attrs, err error) {
	replies, err := Execute(t.Request(unix.NFT_MSG_GETRULE, unix.NLM_F_DUMP, String(unix.NFTA_RULE_CHAIN, chain)))
	for _, reply := range replies {
		rules = append(rules, reply.Get(unix.NFTA_RULE_EXPRESSIONS))
	}
	return rules, err
}

// Dump visits a table's objects of one kind. What does not exist reads as empty. It
// reports whether anyone committed meanwhile, which can make a dump of chains or sets skip some.
func (c *Conn) Dump(t Table, operation uint8, visit func(Attrs), attributes ...[]byte) (interrupted bool, err error) {
	for reply, err := range c.Stream(t.Request(operation, unix.NLM_F_DUMP, attributes...)) {
		switch {
		case errors.Is(err, unix.ENOENT):
			return false, nil
		case err != nil:
			return false, err
		case reply.Name(unix.NFTA_TABLE_NAME) == t.Name: // Kernels before 6.4 list the chains of all tables.
			visit(reply.Attrs)
		}
		interrupted = interrupted || reply.interrupted()
	}
	return interrupted, nil
}

// Chains lists those of all tables, and none where the kernel has no nf_tables.
func Chains() ([]Reply, error) {
	replies, err := Execute(Request(unix.NFNL_SUBSYS_NFTABLES, unix.NFT_MSG_GETCHAIN, unix.AF_UNSPEC, unix.NLM_F_DUMP))
	if err != nil && !Absent(err) {
		return nil, fmt.Errorf("list the chains of nftables: %w", err)
	}
	return replies, nil
}
