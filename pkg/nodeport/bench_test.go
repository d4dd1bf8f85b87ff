package nodeport_test

import (
	"net/netip"
	"runtime/debug"
	"testing"

	"github.com/prometheus/procfs"

	"github.com/sluice/sluice/pkg/nodeport"
)

// BenchmarkDefaultRange listens on the 2,768 default NodePorts in both families.
// Run it with -benchtime=1x on an idle machine: the kernel's share is the growth
// of all slab memory, and later rounds reuse what the first one freed.
func BenchmarkDefaultRange(b *testing.B) {
	var process, kernel float64
	for b.Loop() {
		processBefore, kernelBefore := megabytes(b)
		h, _ := newHolder(b, nodeport.Config{})
		for port := uint16(30000); port <= 32767; port++ {
			for _, addr := range []netip.Addr{netip.IPv4Unspecified(), netip.IPv6Unspecified()} {
				h.Listen(nodeport.Port{Protocol: nodeport.TCP, Addr: netip.AddrPortFrom(addr, port)})
			}
		}
		if stats := h.Stats(); stats.Held != 2*2768 {
			b.Fatalf("not all are held: %+v", stats)
		}
		processAfter, kernelAfter := megabytes(b)
		process, kernel = max(process, processAfter-processBefore), max(kernel, kernelAfter-kernelBefore)
		h.Close()
	}
	b.ReportMetric(process, "process-MB")
	b.ReportMetric(kernel, "kernel-MB")
}

func megabytes(b *testing.B) (resident, slab float64) {
	b.StopTimer()
	defer b.StartTimer()
	debug.FreeOSMemory()
	fs, err := procfs.NewDefaultFS()
	must(b, err)
	self, err := fs.Self()
	must(b, err)
	status, err := self.NewStatus()
	must(b, err)
	machine, err := fs.Meminfo()
	must(b, err)
	return float64(status.VmRSS) / 1e6, float64(*machine.SlabBytes) / 1e6
}
