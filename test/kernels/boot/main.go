// Command boot runs a static program, such as a Go test, as root on one of
// Debian's kernels under qemu, and exits with its status. hack/guest.sh hands it
// to "go test -exec".
//
// The guest lives in memory. It has its suite's iptables, nft, conntrack, ipset
// and busybox, the folder testdata, the proxy that SLUICE_TEST_PROXY names, and
// what SLUICE_TEST_FILES lists, at the same paths as outside; its programs are on PATH too.
// qemu runs in a network namespace with no link out.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"syscall"
	"time"

	"github.com/sluice/sluice/test/debian"
	"github.com/sluice/sluice/test/lab"
)

var (
	linux = flag.String("linux", debian.Bookworm.Linux, "the kernel's `version`")
	api   = flag.Bool("api", false,
		"run an API server outside for lab.StartControlPlane, and add upstream's kube-proxy")
	limit = flag.Duration("limit", 30*time.Minute, "when to end a guest that hangs")
)

func main() {
	lab.Enter()
	flag.Parse()
	status, err := run()
	if err != nil {
		fmt.Fprintln(os.Stderr, "boot:", err)
		status = 1
	}
	os.Exit(status)
}

func run() (status int, err error) {
	if flag.NArg() == 0 {
		return 0, errors.New("name a program to run")
	}
	suite, err := debian.WithLinux(*linux)
	if err != nil {
		return 0, err
	}
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM)
	defer stop()
	ctx, cancel := context.WithTimeout(ctx, *limit)
	defer cancel()
	dir, err := os.MkdirTemp("", "sluice-guest")
	if err != nil {
		return 0, err
	}
	defer os.RemoveAll(dir)

	g := &guest{suite: suite, dir: dir, command: flag.Args(), files: map[string]string{}}
	cache, err := os.UserCacheDir()
	if err != nil {
		return 0, err
	}
	g.env = []string{"SLUICE_TEST_LINUX=" + suite.Linux, "XDG_CACHE_HOME=" + cache}
	if _, err := os.Stat("testdata"); err == nil {
		g.files["/guest/testdata"] = "testdata"
	}
	if proxy := os.Getenv("SLUICE_TEST_PROXY"); proxy != "" {
		g.files["/guest/bin/sluice"] = proxy
		g.env = append(g.env, "SLUICE_TEST_PROXY=/guest/bin/sluice")
	}
	for _, path := range filepath.SplitList(os.Getenv("SLUICE_TEST_FILES")) {
		info, err := os.Stat(path)
		if err != nil {
			return 0, err
		}
		g.files[path] = path
		if !info.IsDir() {
			g.programs = append(g.programs, path)
		}
	}
	if *api {
		g.files["/guest/bin/kube-proxy"], err = lab.FindBinary("kube-proxy")
		if err != nil {
			return 0, err
		}
		controlPlane, err := lab.StartControlPlane(ctx, lab.Thrifty)
		if err != nil {
			return 0, err
		}
		defer controlPlane.Close()
		g.files["/guest/control-plane"] = filepath.Dir(controlPlane.AdminKubeconfig)
		g.env = append(g.env, lab.OuterControlPlaneEnv+"=/guest/control-plane")
		g.network = true
	}
	return g.run(ctx)
}
