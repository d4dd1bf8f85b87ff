package model

// Scheduler is the way in which a new connection's endpoint is chosen.
type Scheduler uint8

// The schedulers.
const (
	Random     Scheduler = iota
	RoundRobin           // each endpoint in turn
	SourceHash           // by the client's address, the same on every node
)

func (s Scheduler) String() string { return [...]string{"random", "round-robin", "source-hash"}[s] }
