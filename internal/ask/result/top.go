package result

import (
	"cmp"
	"net/netip"
	"slices"
	"strings"
	"time"
)

// Top is what "sluice top -o json" prints.
type Top struct {
	Time time.Time `json:"time"`
	// Seconds is for how long connections have been counted.
	Seconds float64 `json:"seconds"`
	// Services has those with any traffic, the busiest first, or else the one that was named.
	Services []Traffic `json:"services"`
	// Endpoints are those of the Service that was named.
	Endpoints []Traffic `json:"endpoints,omitempty"`
	// Nodes are those whose samples the kubectl plugin has added up.
	Nodes []string `json:"nodes,omitempty"`
	// Notes say what the counts miss.
	Notes []string `json:"notes,omitempty"`
}

// Traffic is the connections through this node to a Service, or to one of its endpoints.
type Traffic struct {
	Service  string         `json:"service"`
	Endpoint netip.AddrPort `json:"endpoint,omitzero"`
	// New counts the connections that were sent to an endpoint, and NewPerSecond
	// is their rate in the last interval.
	New          uint64  `json:"new"`
	NewPerSecond float64 `json:"newPerSecond"`
	// Open and Unanswered are the flows that exist now, with and without a reply.
	Open       uint64 `json:"open"`
	Unanswered uint64 `json:"unanswered"`
	// Refused counts the connections that an endpoint refused, or the node for want of one.
	Refused uint64 `json:"refused"`
	// Dropped counts the TCP connections that arrived at the node, and were neither sent on nor refused.
	Dropped uint64 `json:"dropped"`
}

// Add adds another node's counts.
func (t *Traffic) Add(other Traffic) {
	t.New += other.New
	t.NewPerSecond += other.NewPerSecond
	t.Open += other.Open
	t.Unanswered += other.Unanswered
	t.Refused += other.Refused
	t.Dropped += other.Dropped
}

var columns = map[string]func(Traffic) float64{
	"new":        func(t Traffic) float64 { return t.NewPerSecond },
	"open":       func(t Traffic) float64 { return float64(t.Open) },
	"unanswered": func(t Traffic) float64 { return float64(t.Unanswered) },
	"refused":    func(t Traffic) float64 { return float64(t.Refused) },
	"dropped":    func(t Traffic) float64 { return float64(t.Dropped) },
}

// Orders lists the columns to rank by, in the order in which they break ties.
var Orders = []string{"new", "refused", "dropped", "unanswered", "open"}

// Rank sorts the rows by one of Orders, the busiest first.
func (t *Top) Rank(by string) {
	orders := append([]string{by}, Orders...)
	busiestFirst := func(a, b Traffic) int {
		for _, order := range orders {
			if c := cmp.Compare(columns[order](b), columns[order](a)); c != 0 {
				return c
			}
		}
		return cmp.Or(strings.Compare(a.Service, b.Service), a.Endpoint.Compare(b.Endpoint))
	}
	slices.SortFunc(t.Services, busiestFirst)
	slices.SortFunc(t.Endpoints, busiestFirst)
}
