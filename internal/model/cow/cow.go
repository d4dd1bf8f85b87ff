// Package cow has a sorted map that is copied on write. A snapshot costs
// constant time and needs no lock, which is how readers get the state of 10,000
// Services without ever holding up the goroutine that changes it.
package cow

import (
	"iter"

	"github.com/tidwall/btree"
)

// Map belongs to one goroutine. Its snapshots may be read by any.
type Map[K, V any] struct{ tree *btree.BTreeG[pair[K, V]] }

type pair[K, V any] struct {
	key   K
	value V
}

// New returns an empty Map that is sorted by compare.
func New[K, V any](compare func(a, b K) int) Map[K, V] {
	// Small nodes, since each change after a snapshot copies those on its path.
	options := btree.Options{Degree: 8, NoLocks: true}
	return Map[K, V]{btree.NewBTreeGOptions(func(a, b pair[K, V]) bool { return compare(a.key, b.key) < 0 }, options)}
}

// Snapshot returns a Map that later changes to m leave as it is.
func (m Map[K, V]) Snapshot() Map[K, V] { return Map[K, V]{m.tree.Copy()} }

// Get returns the value of a key, and whether it is there.
func (m Map[K, V]) Get(key K) (V, bool) {
	p, ok := m.tree.Get(pair[K, V]{key: key})
	return p.value, ok
}

// Set adds or replaces a key. Snapshots share the value, so it must not change.
func (m Map[K, V]) Set(key K, value V) { m.tree.Set(pair[K, V]{key, value}) }

// Delete removes a key, if it is there.
func (m Map[K, V]) Delete(key K) { m.tree.Delete(pair[K, V]{key: key}) }

// Len returns the number of keys.
func (m Map[K, V]) Len() int { return m.tree.Len() }

// All yields the keys in order. The Map must not change meanwhile.
func (m Map[K, V]) All() iter.Seq2[K, V] {
	return func(yield func(K, V) bool) {
		m.tree.Scan(func(p pair[K, V]) bool { return yield(p.key, p.value) })
	}
}

// From is All without the keys before first.
func (m Map[K, V]) From(first K) iter.Seq2[K, V] {
	return func(yield func(K, V) bool) {
		m.tree.Ascend(pair[K, V]{key: first}, func(p pair[K, V]) bool { return yield(p.key, p.value) })
	}
}

// Keys and Values return all, in the order of the keys.
func (m Map[K, V]) Keys() (keys []K) {
	m.tree.Scan(func(p pair[K, V]) bool { keys = append(keys, p.key); return true })
	return keys
}

func (m Map[K, V]) Values() (values []V) {
	m.tree.Scan(func(p pair[K, V]) bool { values = append(values, p.value); return true })
	return values
}
