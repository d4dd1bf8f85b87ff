// Package wakeup tells a goroutine that it has work, without waiting for it.
package wakeup

// Send wakes whoever receives from a channel with room for one. Signals that come
// before the receiver has looked count as one.
func Send(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}
