package shrink

import (
	"maps"
	"runtime"
	"testing"
)

func TestMapKeepsEntriesAndDropsRoom(t *testing.T) {
	m := map[int]int{}
	for i := range 1 << 18 {
		m[i] = -i
	}
	maps.DeleteFunc(m, func(key, _ int) bool { return key > 1 })
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	fitted := Map(m)
	runtime.ReadMemStats(&after)
	if size := after.TotalAlloc - before.TotalAlloc; size > 1<<16 || !maps.Equal(fitted, map[int]int{0: 0, 1: -1}) {
		t.Errorf("got %v in %d bytes", fitted, size)
	}
}

func TestCopyingIsAmortised(t *testing.T) {
	const entries, deletions = 1000, 100000
	var d Deletions
	copied := 0
	for range deletions {
		d++
		if d.Due(entries) {
			copied += entries
		}
	}
	if copied == 0 || copied > deletions {
		t.Errorf("%d deletions copied %d entries", deletions, copied)
	}
}
