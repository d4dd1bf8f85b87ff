// Package shrink gives back the memory of maps. A Go map keeps the size that it
// once had, and even grows under churn, since deleted entries leave marks.
package shrink

import "maps"

// Deletions counts what was deleted from some maps since they were made.
type Deletions int

// Due reports whether maps of that many entries are worth copying, and if so
// starts the count again. Copying thus costs each deletion a constant time.
func (d *Deletions) Due(entries int) bool {
	const tooFew = 64
	if int(*d) <= entries+tooFew {
		return false
	}
	*d = 0
	return true
}

// Map returns a copy of m that is no larger than its entries need. maps.Clone
// would keep the size.
func Map[K comparable, V any](m map[K]V) map[K]V {
	fitted := make(map[K]V, len(m))
	maps.Copy(fitted, m)
	return fitted
}
