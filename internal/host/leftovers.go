package host

import (
	"errors"
	"fmt"
	"io/fs"

	"golang.org/x/sys/unix"

	"github.com/sluice/sluice/internal/host/nfnetlink"
	"github.com/sluice/sluice/pkg/ipfamily"
)

// nftablesTable is where kube-proxy's nftables mode and the nftables data plane keep their rules.
const nftablesTable = "kube-proxy"

// NftablesTable names a family's table as nft does, such as "ip kube-proxy".
func NftablesTable(family ipfamily.Family) string {
	if family == ipfamily.IPv6 {
		return "ip6 " + nftablesTable
	}
	return "ip " + nftablesTable
}

// HasNftablesTable is also false where the kernel has no nf_tables.
func HasNftablesTable(family ipfamily.Family) (bool, error) {
	name := nfnetlink.String(unix.NFTA_TABLE_NAME, nftablesTable)
	_, err := nfnetlink.Execute(nfnetlink.Request(unix.NFNL_SUBSYS_NFTABLES, unix.NFT_MSG_GETTABLE,
		nfnetlink.Protocol(family), 0, name))
	if err != nil && !errors.Is(err, fs.ErrNotExist) && !nfnetlink.Absent(err) {
		return false, fmt.Errorf("look for the nftables table %s: %w", NftablesTable(family), err)
	}
	return err == nil, nil
}

// DeleteNftablesTable removes that table, if there is one.
func DeleteNftablesTable(family ipfamily.Family) error {
	if has, err := HasNftablesTable(family); !has {
		return err
	}
	if err := deleteTable(family, nftablesTable); err != nil {
		return fmt.Errorf("delete the nftables table %s: %w", NftablesTable(family), err)
	}
	return nil
}
