package iptrestore

import (
	"context"
	"time"
)

// driver is all that differs between the backends.
type driver interface {
	// The methods that read are safe for concurrent use.

	// chainNames returns the names of a table's chains.
	chainNames(ctx context.Context, table string) ([]string, error)
	// read returns every chain of a table, with the rules of those that keep picks.
	read(ctx context.Context, table string, keep func(string) bool, counters bool) (snapshot, error)
	// readChains returns those of the named chains that exist.
	readChains(ctx context.Context, table string, names []string, counters bool) (snapshot, error)
	// findJump looks for a jump in a chain that iptables cannot print.
	findJump(ctx context.Context, j Jump) (bool, error)
	// lockOptions sets how a run of iptables-restore locks.
	lockOptions(c *command)

	// The rest serve one Writer, on its goroutine.

	// begin takes what lock the backend has. end follows even if that failed.
	begin(ctx context.Context, s *session, patience time.Duration) error
	end(s *session)
	// fit returns how many of the steps go in the next restore: 0 if the first
	// alone is longer than maxSize.
	fit(steps []step, maxSize int) int
	// collect deletes as much garbage as one turn should. It empties all of it
	// before it deletes any, since garbage jumps to garbage.
	collect(ctx context.Context, s *session) error
	// dueChecks looks for signs of other programs' changes, cheaply, and returns
	// what should be read now.
	dueChecks(w *Writer) ([]check, error)
	// doubt returns those two of the Findings.
	doubt(w *Writer) (possible, likely bool)
	// beforeRead is told that a whole table is about to be read.
	beforeRead(table string) error
}

var drivers = map[Backend]func(*Kernel) driver{NFT: newNFT, Legacy: newLegacy}
