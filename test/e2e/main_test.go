// Package e2e runs a proxy binary against a real API server and judges it by
// real packets.
//
// Every scenario has the subtests nft, legacy and nftables, which run Sluice: a build of
// cmd/sluice, or the binary that SLUICE_TEST_PROXY names. Scenarios for
// behaviour that Sluice shares with kube-proxy have a fourth, upstream, which
// runs the real kube-proxy and so proves the scenario itself right. It takes any
// other proxy from SLUICE_TEST_UPSTREAM.
//
//	go test ./test/e2e -run /upstream
package e2e

import (
	"context"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"sync"
	"testing"

	"k8s.io/apimachinery/pkg/util/version"

	"github.com/sluice/sluice/test/lab"
)

var (
	controlPlane   *lab.ControlPlane
	sluiceBinary   func() (string, error)
	upstreamBinary = sync.OnceValues(findUpstream)
)

// apiRelease is that of the API server, and so of kube-proxy.
var apiRelease = sync.OnceValue(func() *version.Version {
	info, err := controlPlane.Client.Discovery().ServerVersion()
	if err != nil {
		panic(err)
	}
	return version.MustParseGeneric(info.GitVersion)
})

func findUpstream() (string, error) {
	if path := os.Getenv("SLUICE_TEST_UPSTREAM"); path != "" {
		return exec.LookPath(path)
	}
	return lab.FindBinary("kube-proxy")
}

func TestMain(m *testing.M) {
	lab.Enter()
	if err := run(m); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func run(m *testing.M) error {
	// Scenarios mostly wait, so more of them run at once than there are cores.
	if err := flag.Set("test.parallel", "12"); err != nil {
		return err
	}
	dir, err := os.MkdirTemp("", "sluice-e2e")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	sluiceBinary = sync.OnceValues(func() (string, error) { return lab.ProxyBinary(dir) })

	controlPlane, err = lab.StartControlPlane(context.Background(), lab.Thrifty)
	if err != nil {
		return err
	}
	defer controlPlane.Close()
	m.Run()
	return nil
}
