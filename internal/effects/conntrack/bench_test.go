package conntrack

import (
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

// BenchmarkChurn changes 20 endpoints a second over a table of 200,000 entries,
// and reports the process's share of a core. Run it with -benchtime=1200x.
func BenchmarkChurn(b *testing.B) {
	for name, protocol := range map[string]uint8{"tcp": tcp, "udp": udp} {
		b.Run(name, func(b *testing.B) {
			r := newRig(b, false)
			defer func() { must(b, r.kernel.Flush()) }()
			frontend := func(i int) Frontend { return Frontend{protocol, r.addr(uint32(500000 + i%1000)), 53} }
			for i := range 200000 {
				r.flow(frontend(i), r.a, replied)
				r.Set(frontend(i), list(r.a, r.b))
			}
			r.check()

			passes, before := r.passes.Load(), processTime(b)
			tick := time.NewTicker(time.Second / 20)
			defer tick.Stop()
			for i := 0; b.Loop(); i++ {
				<-tick.C
				r.Set(frontend(i), list(r.a, r.b))
				r.Set(frontend(i), list(r.a, r.c))
				r.Commit()
			}
			b.ReportMetric(100*(processTime(b)-before).Seconds()/b.Elapsed().Seconds(), "%core")
			b.ReportMetric(b.Elapsed().Seconds()/float64(max(1, r.passes.Load()-passes)), "s/pass")
		})
	}
}

func processTime(b *testing.B) time.Duration {
	var t unix.Timespec
	must(b, unix.ClockGettime(unix.CLOCK_PROCESS_CPUTIME_ID, &t))
	return time.Duration(t.Nano())
}
