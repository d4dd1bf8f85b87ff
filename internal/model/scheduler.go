package model

import (
	"slices"
	"strings"
)

// AnnotationScheduler chooses a Service's Scheduler by its name.
const AnnotationScheduler = "sluice/scheduler"

// Scheduler is the way in which a new connection's endpoint is chosen.
type Scheduler uint8

// The schedulers.
const (
	Random          Scheduler = iota
	RoundRobin                // each endpoint in turn
	SourceHash                // by the client's address, the same on every node
	LeastConnection           // mostly the endpoints with the fewest open connections
)

var schedulerNames = []string{"random", "round-robin", "source-hash", "least-connection"}

func (s Scheduler) String() string { return schedulerNames[s] }

// ParseScheduler is the inverse of Scheduler.String.
func ParseScheduler(name string) (Scheduler, bool) {
	i := slices.Index(schedulerNames, name)
	return Scheduler(max(i, 0)), i >= 0
}

func askedScheduler(annotations map[string]string) string {
	return intern(annotation(annotations, AnnotationScheduler))
}

// Scheduling is what a node offers.
type Scheduling struct {
	// Default is for Services that ask for nothing, or for something wrong.
	Default Scheduler
}

// Choose returns the scheduler for a wish, which may be empty, and the reason if
// that is not met.
func (s Scheduling) Choose(asked string) (scheduler Scheduler, reason string) {
	switch wish, known := ParseScheduler(asked); {
	case asked == "":
		return s.Default, ""
	case !known:
		return s.Default, AnnotationScheduler + " must be one of " + strings.Join(schedulerNames, ", ")
	default:
		return wish, ""
	}
}
