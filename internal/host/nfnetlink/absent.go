package nfnetlink

import (
	"errors"

	"golang.org/x/sys/unix"
)

// Absent reports whether the error of a well-formed request says that the kernel
// lacks its subsystem, or netfilter's netlink altogether.
func Absent(err error) bool {
	return errors.Is(err, unix.EINVAL) || errors.Is(err, unix.EPROTONOSUPPORT) || errors.Is(err, unix.EOPNOTSUPP)
}
