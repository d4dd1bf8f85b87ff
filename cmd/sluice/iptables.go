package main

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"syscall"

	"github.com/sluice/sluice/internal/host"
	"github.com/sluice/sluice/pkg/iptrestore"
)

// plainIPTables matches the names under which kube-proxy's image has the node's
// iptables backend. In Sluice's image they are links to this program.
var plainIPTables = regexp.MustCompile(`^(ip6?tables)(-save|-restore)?$`)

// execIPTables replaces the process with the program that a plain name stands
// for, on the backend that the daemon would choose. It returns only on failure.
func execIPTables(name string, args []string) error {
	// Without the backends' own names, detection would run the plain one: this program.
	for _, tool := range []string{"iptables-nft", "ip6tables-nft"} {
		if _, err := exec.LookPath(tool); err != nil {
			return err
		}
	}
	backend := iptrestore.Backend(os.Getenv("SLUICE_IPTABLES_BACKEND"))
	if !slices.Contains(host.Backends, backend) {
		var err error
		backend, _, err = host.DetectBackend(context.Background())
		if err != nil {
			return err
		}
	}
	path, err := exec.LookPath(plainIPTables.ReplaceAllString(name, "${1}-"+string(backend)+"${2}"))
	if err != nil {
		return err
	}
	return fmt.Errorf("run %s: %w", path, syscall.Exec(path, append([]string{path}, args...), os.Environ()))
}
