package host

import (
	"errors"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"github.com/sluice/sluice/internal/host/nfnetlink"
	"github.com/sluice/sluice/pkg/ipfamily"
)

// From linux/netfilter/nfnetlink_acct.h.
const (
	acctNew     = 0
	acctGet     = 1
	acctName    = 1
	acctPackets = 2
)

// EnsureCounter creates an nfacct object, unless it exists.
func EnsureCounter(name string) error {
	_, err := nfnetlink.Execute(nfnetlink.Request(unix.NFNL_SUBSYS_ACCT, acctNew, unix.AF_UNSPEC,
		netlink.Create|netlink.Acknowledge, nfnetlink.String(acctName, name)))
	if errors.Is(err, unix.EBUSY) || errors.Is(err, unix.EEXIST) {
		return nil
	}
	return err
}

// CountedPackets returns the packet count of each nfacct object, by name.
func CountedPackets() (map[string]uint64, error) {
	counts := map[string]uint64{}
	err := nfnetlink.Query(nfnetlink.Request(unix.NFNL_SUBSYS_ACCT, acctGet, unix.AF_UNSPEC, netlink.Dump),
		func(attrs *netlink.AttributeDecoder) {
			name, packets := "", uint64(0)
			for attrs.Next() {
				switch attrs.Type() {
				case acctName:
					name = attrs.String()
				case acctPackets:
					packets = attrs.Uint64()
				}
			}
			counts[name] = packets
		})
	return counts, err
}

func deleteTable(family ipfamily.Family, table string) error {
	return nfnetlink.Commit(nfnetlink.Request(unix.NFNL_SUBSYS_NFTABLES, unix.NFT_MSG_DELTABLE,
		nfnetlink.Protocol(family), 0, nfnetlink.String(unix.NFTA_TABLE_NAME, table)))
}
