package httpserver

import (
	"math"
	"net"
	"net/http"
	"slices"
	"testing"
)

// namedConn notes its name when it is closed.
type namedConn struct {
	net.Conn
	name   string
	closed *[]string
}

func (c namedConn) Close() error {
	*c.closed = append(*c.closed, c.name)
	return nil
}

func TestTheIdlestMakesRoom(t *testing.T) {
	pool := newPool(0)
	pool.size = 3
	var closed []string
	report := func(name string, states ...http.ConnState) {
		for _, state := range states {
			pool.NewServer(nil).ConnState(namedConn{name: name, closed: &closed}, state)
		}
	}
	expect := func(want ...string) {
		t.Helper()
		if !slices.Equal(closed, want) {
			t.Errorf("closed %q, want %q", closed, want)
		}
		closed = nil
	}
	report("working", http.StateNew, http.StateActive)
	report("regular", http.StateNew, http.StateActive, http.StateIdle)
	report("once", http.StateNew, http.StateActive, http.StateIdle)
	report("regular", http.StateActive, http.StateIdle)
	expect()

	report("silent", http.StateNew)
	expect("once")
	report("once", http.StateActive, http.StateClosed) // What its server reports late takes no place.
	report("second", http.StateNew)
	report("third", http.StateNew)
	report("fourth", http.StateNew)
	expect("regular", "working", "silent")

	report("third", http.StateClosed)
	report("fifth", http.StateNew)
	expect()
}

func TestPoolSize(t *testing.T) {
	for descriptors, want := range map[uint64]int{64: 8, 1024: 32, 1 << 20: 1024, math.MaxUint64: 1024} {
		if got := newPool(descriptors).size; got != want {
			t.Errorf("%d descriptors: %d connections, want %d", descriptors, got, want)
		}
	}
}
