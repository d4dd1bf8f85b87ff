package iptrestore

import (
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
)

// In a user namespace iptables cannot enlarge its netlink buffer, so the real
// kernel refuses long batches.
func TestAChainTooLongForOneBatchIsNeverBroken(t *testing.T) {
	const inside = "IPTRESTORE_TEST_USERNS"
	if os.Getenv(inside) == "" {
		cmd := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$", "-test.v")
		cmd.Env = append(os.Environ(), inside+"=1")
		root := []syscall.SysProcIDMap{{Size: 1}}
		cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWUSER, UidMappings: root, GidMappings: root}
		if out, err := cmd.CombinedOutput(); err != nil || !strings.Contains(string(out), "--- PASS") {
			t.Fatalf("%v:\n%s", err, out)
		}
		return
	}
	b := newFixture(t, NFT)
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	b.must(err)
	defer listener.Close()
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			_ = conn.Close()
		}
	}()
	// The rule that matters is the last, so a chain that is half written refuses.
	withLast := func(rules []string) []string {
		return append(rules, "-d 127.0.0.9/32 -p tcp -j DNAT --to-destination "+listener.Addr().String())
	}
	b.set(top, withLast(dnats(3000))...)
	b.apply()
	if b.w.maxSize >= 3000 {
		t.Fatal("the kernel took the whole chain, so nothing was split")
	}

	var done atomic.Bool
	failure := make(chan error)
	go func() {
		for n := 0; !done.Load() && n < 20000; n++ {
			conn, err := net.Dial("tcp", "127.0.0.9:9999")
			if err != nil {
				failure <- fmt.Errorf("connection %d: %w", n, err)
				return
			}
			_, _ = io.Copy(io.Discard, conn)
			_ = conn.Close()
		}
		failure <- nil
	}()
	rules := dnats(3000)
	slices.Reverse(rules)
	b.set(top, withLast(rules)...)
	b.apply()
	done.Store(true)
	b.must(<-failure)
}
