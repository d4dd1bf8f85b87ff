package conntrack

import (
	"testing"

	"golang.org/x/sys/unix"
)

// FuzzEntry starts from an entry as the kernel sends it.
func FuzzEntry(f *testing.F) {
	r := newRig(f, false)
	r.flow(r.dns, r.a)
	kernel := table{family: unix.AF_INET}
	must(f, kernel.open())
	must(f, kernel.dump(f.Context(), filter{protocol: udp}, func(e attrs) error {
		for size := range len(e) + 1 {
			f.Add([]byte(e[:size]))
		}
		return nil
	}))
	kernel.close()
	f.Fuzz(func(t *testing.T, data []byte) {
		got, ok := attrs(data).flow()
		if ok != (got.dst.IsValid() && got.backend.IsValid()) {
			t.Errorf("got %+v, %v", got, ok)
		}
	})
}
