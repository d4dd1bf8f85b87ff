package main

import "fmt"

// exitError ends the program with a status other than the usual 1, or without a
// message: err is nil when the command's output has said everything.
type exitError struct {
	code int
	err  error
}

func (e exitError) Error() string {
	if e.err == nil {
		return fmt.Sprint("exit status ", e.code)
	}
	return e.err.Error()
}

func (e exitError) Unwrap() error { return e.err }
