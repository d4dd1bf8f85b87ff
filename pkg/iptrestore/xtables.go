package iptrestore

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"
)

// tableInfo is the kernel's struct ipt_getinfo: the outline of a legacy table.
// Built-in chains come first in a table, so their offsets move exactly when a
// rule is added to one or removed from it.
type tableInfo struct {
	name       [32]byte
	validHooks uint32
	hookEntry  [5]uint32
	underflow  [5]uint32
	entries    uint32
	size       uint32
}

// legacyTableExists must come before any other question: asking creates a table.
func (k *Kernel) legacyTableExists(table string) (bool, error) {
	path := "/proc/net/ip_tables_names"
	if k.family == IPv6 {
		path = "/proc/net/ip6_tables_names"
	}
	names, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return false, nil
	}
	return slices.Contains(strings.Fields(string(names)), table), err
}

// legacyInfo takes no lock. It returns the zero value if there is no such table.
func (k *Kernel) legacyInfo(table string) (tableInfo, error) {
	const soGetInfo = 64 // IPT_SO_GET_INFO and IP6T_SO_GET_INFO
	var info tableInfo
	if exists, err := k.legacyTableExists(table); !exists {
		return info, err
	}
	domain, level := unix.AF_INET, unix.IPPROTO_IP
	if k.family == IPv6 {
		domain, level = unix.AF_INET6, unix.IPPROTO_IPV6
	}
	fd, err := unix.Socket(domain, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return info, fmt.Errorf("ask about table %s: %w", table, err)
	}
	defer unix.Close(fd)
	copy(info.name[:len(info.name)-1], table)
	size := uint32(unsafe.Sizeof(info))
	_, _, errno := unix.Syscall6(unix.SYS_GETSOCKOPT, uintptr(fd), uintptr(level), soGetInfo,
		uintptr(unsafe.Pointer(&info)), uintptr(unsafe.Pointer(&size)), 0)
	if errno != 0 {
		return tableInfo{}, fmt.Errorf("ask about table %s: %w", table, errno)
	}
	return info, nil
}
