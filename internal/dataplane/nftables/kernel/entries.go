package kernel

import (
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sluice/sluice/internal/dataplane/nftables/ruleset"
)

// Entry is an element that expires.
type Entry struct {
	ruleset.Element
	Left time.Duration
}

// AddEntries is AddElements for a set whose elements expire.
func (b *Batch) AddEntries(set *ruleset.Set, entries []Entry) {
	b.entryChunks(set, entries, unix.NFT_MSG_NEWSETELEM)
}

// ReplaceEntries changes the time that entries have left. No packet finds one missing.
func (b *Batch) ReplaceEntries(set *ruleset.Set, entries []Entry) {
	b.entryChunks(set, entries, unix.NFT_MSG_DELSETELEM, unix.NFT_MSG_NEWSETELEM)
}

func (b *Batch) entryChunks(set *ruleset.Set, entries []Entry, operations ...uint16) {
	for chunk := range slices.Chunk(entries, elementsPerMessage) {
		for _, operation := range operations {
			b.elementList(operation, set, len(chunk), func(e *encoder, i int) {
				e.key(chunk[i].Key)
				if operation == unix.NFT_MSG_NEWSETELEM {
					e.duration(unix.NFTA_SET_ELEM_TIMEOUT, ruleset.NominalTimeout(chunk[i].Left))
					// Less than a tick of the kernel's clock would mean the whole time-out.
					e.duration(unix.NFTA_SET_ELEM_EXPIRATION, max(chunk[i].Left, 10*time.Millisecond))
				}
			})
		}
		b.mayCut()
	}
}
