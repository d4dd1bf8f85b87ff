package sysctl

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"strings"
	"time"

	"golang.org/x/sys/unix"
	"k8s.io/utils/cpuset"

	"github.com/sluice/sluice/internal/host/nfnetlink"
)

const (
	conntrackPrefix = "net/netfilter/nf_conntrack_"
	// scaledLimitCap keeps a machine with hundreds of cores from reserving gigabytes.
	scaledLimitCap = 1 << 20
	// entriesPerBucket is the load of the hash table when it is full.
	entriesPerBucket = 4
)

// Conntrack holds the wanted conntrack settings. A zero leaves one alone.
type Conntrack struct {
	// MaxPerCore scales the table's limit; when it is 0, Min is ignored too.
	MaxPerCore, Min              int
	TCPEstablished, TCPCloseWait time.Duration
	UDP, UDPStream               time.Duration
	TCPBeLiberal                 bool
}

// LoadConntrack makes the running kernel load connection tracking, by asking for
// its statistics. That needs no modprobe in the container, and tracks nothing yet.
func LoadConntrack() error {
	const getStatsPerCPU = 4 // IPCTNL_MSG_CT_GET_STATS_CPU
	request := nfnetlink.Request(unix.NFNL_SUBSYS_CTNETLINK, getStatsPerCPU, unix.AF_UNSPEC, unix.NLM_F_DUMP)
	if _, err := nfnetlink.Execute(request); err != nil {
		return fmt.Errorf("load conntrack: %w", err)
	}
	return nil
}

// ApplyConntrack writes every setting that it can, and returns the failures.
// The limit and the hash size are only ever raised.
func (r Root) ApplyConntrack(c Conntrack) error {
	var errs []error
	if c.MaxPerCore > 0 {
		limit := max(min(c.MaxPerCore*r.cpus(), scaledLimitCap), c.Min)
		errs = append(errs,
			raise(r.path("proc/sys", conntrackPrefix+"max"), limit),
			raise(r.path("sys/module/nf_conntrack/parameters", "hashsize"), limit/entriesPerBucket))
	}
	for _, timeout := range []struct {
		name  string
		value time.Duration
	}{
		{"tcp_timeout_established", c.TCPEstablished},
		{"tcp_timeout_close_wait", c.TCPCloseWait},
		{"udp_timeout", c.UDP},
		{"udp_timeout_stream", c.UDPStream},
	} {
		if timeout.value > 0 {
			// The kernel counts seconds, and with 0 it would forget every flow at once.
			errs = append(errs, r.Set(conntrackPrefix+timeout.name, max(1, int(timeout.value/time.Second))))
		}
	}
	if c.TCPBeLiberal {
		errs = append(errs, r.Set(TCPBeLiberal, 1))
	}
	return errors.Join(errs...)
}

// cpus counts the machine's CPUs, as the table is shared by all of them while
// the proxy may be pinned to a few.
func (r Root) cpus() int {
	if text, err := os.ReadFile(r.path("sys/devices/system/cpu", "online")); err == nil {
		if online, err := cpuset.Parse(strings.TrimSpace(string(text))); err == nil && online.Size() > 0 {
			return online.Size()
		}
	}
	return runtime.NumCPU()
}

func raise(path string, value int) error {
	current, err := readInt(path)
	if err != nil || current >= value {
		return err
	}
	return writeInt(path, value)
}
