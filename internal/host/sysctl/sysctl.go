// Package sysctl reads and writes the kernel settings that a Service proxy
// needs: sysctls, the conntrack hash size and the process's OOM score.
package sysctl

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
)

// Sysctls that the rules depend on.
const (
	RouteLocalnet = "net/ipv4/conf/all/route_localnet"
	TCPBeLiberal  = "net/netfilter/nf_conntrack_tcp_be_liberal"
)

// Root is the folder that holds proc and sys.
type Root string

// Host is the running kernel.
const Host Root = "/"

// Get reads an integer sysctl, named by its path below /proc/sys.
func (r Root) Get(name string) (int, error) {
	return readInt(r.path("proc/sys", name))
}

// Set writes an integer sysctl unless it has that value already, so that it
// succeeds on a read-only /proc/sys that an init container has prepared.
func (r Root) Set(name string, value int) error {
	return writeInt(r.path("proc/sys", name), value)
}

// SetOOMScoreAdj sets this process's OOM score adjustment.
func (r Root) SetOOMScoreAdj(value int) error {
	return writeInt(r.path("proc/self", "oom_score_adj"), value)
}

func (r Root) path(folder, name string) string {
	return filepath.Join(string(r), folder, name)
}

func readInt(path string) (int, error) {
	text, err := os.ReadFile(path)
	if err != nil {
		return 0, err
	}
	value, err := strconv.Atoi(strings.TrimSpace(string(text)))
	if err != nil {
		return 0, fmt.Errorf("read %s: %w", path, err)
	}
	return value, nil
}

func writeInt(path string, value int) error {
	if current, err := readInt(path); err == nil && current == value {
		return nil
	}
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_TRUNC, 0)
	if err != nil {
		return err
	}
	_, err = file.WriteString(strconv.Itoa(value))
	return errors.Join(err, file.Close())
}
