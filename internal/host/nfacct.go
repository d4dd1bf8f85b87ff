package host

import (
	"errors"

	"golang.org/x/sys/unix"

	"github.com/sluice/sluice/internal/host/nfnetlink"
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
		unix.NLM_F_CREATE|unix.NLM_F_ACK, nfnetlink.String(acctName, name)))
	if errors.Is(err, unix.EBUSY) || errors.Is(err, unix.EEXIST) {
		return nil
	}
	return err
}

// CountedPackets returns the packet count of each nfacct object, by name.
func CountedPackets() (map[string]uint64, error) {
	counts := map[string]uint64{}
	all, err := nfnetlink.Execute(nfnetlink.Request(unix.NFNL_SUBSYS_ACCT, acctGet, unix.AF_UNSPEC, unix.NLM_F_DUMP))
	for _, reply := range all {
		counts[reply.Name(acctName)] = reply.Uint64(acctPackets)
	}
	return counts, err
}
