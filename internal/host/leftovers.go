package host

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strings"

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
	_, err := nfnetlink.Execute(nfnetlink.TableOf(family, nftablesTable).Request(unix.NFT_MSG_GETTABLE, 0))
	if err != nil && !errors.Is(err, fs.ErrNotExist) && !nfnetlink.Absent(err) {
		return false, fmt.Errorf("look for the nftables table %s: %w", NftablesTable(family), err)
	}
	return err == nil, nil
}

// MayHaveServiceRules is false on a node where no proxy has run since it
// booted. It takes the same short time however many rules there are, so on the
// legacy backend any nat table counts. Ask before probing creates that table.
func MayHaveServiceRules() bool {
	for _, path := range []string{"/proc/net/ip_tables_names", "/proc/net/ip6_tables_names"} {
		names, _ := os.ReadFile(path) // Without the module there is no file, and no table.
		if slices.Contains(strings.Fields(string(names)), "nat") {
			return true
		}
	}
	for _, family := range ipfamily.All() {
		services := nfnetlink.String(unix.NFTA_CHAIN_NAME, "KUBE-SERVICES")
		_, err := nfnetlink.Execute(nfnetlink.TableOf(family, "nat").Request(unix.NFT_MSG_GETCHAIN, 0, services))
		if has, _ := HasNftablesTable(family); has || err == nil {
			return true
		}
	}
	return false
}
