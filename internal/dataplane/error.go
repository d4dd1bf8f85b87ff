package dataplane

import (
	"errors"

	"github.com/sluice/sluice/internal/model"
)

// Cause is the kind of a failure, as the metrics label it.
type Cause string

// The causes. Only Rejected can be the fault of a Service.
const (
	Locked   Cause = "lock"
	Rejected Cause = "rejected"
	TooLong  Cause = "too_long"
	Timeout  Cause = "timeout"
	System   Cause = "system"
)

// Error is a failure whose Cause is known.
type Error struct {
	Err   error
	Cause Cause
	// Service is set if the kernel named a rule of one.
	Service model.Name
}

func (e *Error) Error() string { return e.Err.Error() }
func (e *Error) Unwrap() error { return e.Err }

// CauseOf returns System for an error that is no *Error.
func CauseOf(err error) Cause {
	if known, ok := errors.AsType[*Error](err); ok {
		return known.Cause
	}
	return System
}

// Busy says that another program holds the lock.
type Busy struct{ Holder string }

func (b *Busy) Error() string { return "the xtables lock is held by " + b.Holder }
