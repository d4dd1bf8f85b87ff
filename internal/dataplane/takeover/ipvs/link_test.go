package ipvs

import (
	"errors"
	"syscall"
	"testing"
)

func TestAFailedLookIsNotAbsence(t *testing.T) {
	var limit syscall.Rlimit
	if err := syscall.Getrlimit(syscall.RLIMIT_NOFILE, &limit); err != nil {
		t.Fatal(err)
	}
	if err := syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Max: limit.Max}); err != nil {
		t.Fatal(err)
	}
	_, failure := Find()
	present := Present()
	if err := syscall.Setrlimit(syscall.RLIMIT_NOFILE, &limit); err != nil {
		t.Fatal(err)
	}
	if !errors.Is(failure, syscall.EMFILE) || !present {
		t.Errorf("without a socket: got the error %v, and present is %t", failure, present)
	}
}
