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

const addElements, deleteElements = unix.NFT_MSG_NEWSETELEM, unix.NFT_MSG_DELSETELEM

// AddElements adds elements.
func (b *Batch) AddElements(set *ruleset.Set, elements []ruleset.Element) {
	inChunks(b, set, elements, putElement, addElements)
}

// DeleteElements deletes elements by their keys.
func (b *Batch) DeleteElements(set *ruleset.Set, elements []ruleset.Element) {
	inChunks(b, set, elements, putElement, deleteElements)
}

// ReplaceElements gives keys new values. No packet finds a key missing.
func (b *Batch) ReplaceElements(set *ruleset.Set, elements []ruleset.Element) {
	inChunks(b, set, elements, putElement, deleteElements, addElements)
}

// AddEntries is AddElements for a set whose elements expire.
func (b *Batch) AddEntries(set *ruleset.Set, entries []Entry) {
	inChunks(b, set, entries, putEntry, addElements)
}

// ReplaceEntries changes the time that entries have left. No packet finds one missing.
func (b *Batch) ReplaceEntries(set *ruleset.Set, entries []Entry) {
	inChunks(b, set, entries, putEntry, deleteElements, addElements)
}

func inChunks[T ruleset.Element | Entry](
	b *Batch, set *ruleset.Set, all []T, put func(*encoder, *ruleset.Set, T, bool), operations ...uint16,
) {
	for chunk := range slices.Chunk(all, elementsPerMessage) {
		for _, operation := range operations {
			var flags uint16
			if operation == addElements {
				flags = create
			}
			b.Changes += len(chunk)
			b.objects += len(chunk)
			b.message(operation, flags, func(e *encoder) {
				e.Name(unix.NFTA_SET_ELEM_LIST_SET, set.Name)
				e.Nested(unix.NFTA_SET_ELEM_LIST_ELEMENTS, func() {
					for _, element := range chunk {
						e.Nested(unix.NFTA_LIST_ELEM, func() { put(e, set, element, operation == addElements) })
					}
				})
			})
		}
		b.mayCut()
	}
}

// putKey appends an element's key. The empty one is the catch-all of Linux 5.13,
// which only another program adds.
func putKey(e *encoder, key string) {
	const catchAll = 2 // NFT_SET_ELEM_CATCHALL
	if key == "" {
		e.Uint32(unix.NFTA_SET_ELEM_FLAGS, catchAll)
	} else {
		e.Nested(unix.NFTA_SET_ELEM_KEY, func() { e.Bytes(unix.NFTA_DATA_VALUE, key) })
	}
}

// putElement appends an element whole, or else only its key. So does putEntry.
func putElement(e *encoder, set *ruleset.Set, element ruleset.Element, whole bool) {
	putKey(e, element.Key)
	if !whole || !set.IsMap() {
		return
	}
	e.Nested(unix.NFTA_SET_ELEM_DATA, func() {
		switch {
		case !set.Verdicts:
			e.Bytes(unix.NFTA_DATA_VALUE, element.Value)
		case element.Value == ruleset.Dropped:
			e.Nested(unix.NFTA_DATA_VERDICT, func() { e.Uint32(unix.NFTA_VERDICT_CODE, verdictDrop) })
		default:
			e.Nested(unix.NFTA_DATA_VERDICT, func() {
				e.Uint32(unix.NFTA_VERDICT_CODE, verdictGoto)
				e.Name(unix.NFTA_VERDICT_CHAIN, element.Value)
			})
		}
	})
}

func putEntry(e *encoder, _ *ruleset.Set, entry Entry, whole bool) {
	putKey(e, entry.Key)
	if whole {
		e.Uint64(unix.NFTA_SET_ELEM_TIMEOUT, uint64(ruleset.NominalTimeout(entry.Left).Milliseconds()))
		// Less than a tick of the kernel's clock would mean the whole time-out.
		e.Uint64(unix.NFTA_SET_ELEM_EXPIRATION, uint64(max(entry.Left, 10*time.Millisecond).Milliseconds()))
	}
}
