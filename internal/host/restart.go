package host

import (
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/sluice/sluice/internal/host/nfnetlink"
)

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
	for _, family := range []uint8{unix.NFPROTO_IPV4, unix.NFPROTO_IPV6} {
		exists := func(get uint8, names ...[]byte) bool {
			_, err := nfnetlink.Execute(nfnetlink.Request(unix.NFNL_SUBSYS_NFTABLES, get, family, 0, names...))
			return err == nil
		}
		if exists(unix.NFT_MSG_GETTABLE, nfnetlink.String(unix.NFTA_TABLE_NAME, "kube-proxy")) ||
			exists(unix.NFT_MSG_GETCHAIN, nfnetlink.String(unix.NFTA_CHAIN_TABLE, "nat"),
				nfnetlink.String(unix.NFTA_CHAIN_NAME, "KUBE-SERVICES")) {
			return true
		}
	}
	return false
}
