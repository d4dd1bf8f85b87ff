package effects

import (
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/sluice/sluice/pkg/nodeport"
	"github.com/sluice/sluice/pkg/report"
)

// keptHits bounds the ports that Hits lists, since anyone can cause a hit.
const keptHits = 16

// Hits counts the traffic that got past the rules and reached a held port. The
// zero value is ready, and safe for concurrent use.
type Hits struct {
	mu     sync.Mutex
	total  uint64
	recent []hit // the latest first
}

type hit struct {
	port nodeport.Port
	report.HitPort
}

// Add records hits on a port.
func (h *Hits) Add(port nodeport.Port, count int) {
	h.mu.Lock()
	defer h.mu.Unlock()
	latest := hit{port, report.HitPort{
		Port: port.Addr.Port(), Protocol: strings.ToUpper(string(port.Protocol)), Hits: uint64(count), Last: time.Now(),
	}}
	if i := slices.IndexFunc(h.recent, func(other hit) bool { return other.port == port }); i >= 0 {
		latest.Hits += h.recent[i].Hits
		h.recent = slices.Delete(h.recent, i, i+1)
	}
	h.recent = slices.Insert(h.recent[:min(len(h.recent), keptHits-1)], 0, latest)
	h.total += uint64(count)
}

// List returns the ports last hit, the latest first, and the hits on all ports.
func (h *Hits) List() (ports []report.HitPort, total uint64) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, r := range h.recent {
		ports = append(ports, r.HitPort)
	}
	return ports, h.total
}
