package doctor

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/sluice/sluice/internal/host"
	"github.com/sluice/sluice/pkg/iptrestore"
)

// addChain makes a chain for one test.
func addChain(t *testing.T, tool, table, chain string) {
	t.Helper()
	change(t, fmt.Sprintf("%s -t %s -N %s", tool, table, chain), fmt.Sprintf("%s -t %s -X %s", tool, table, chain))
}

// pretendVersion puts an iptables first in PATH that reports another version.
func pretendVersion(t *testing.T, backend iptrestore.Backend, version string) {
	dir := t.TempDir()
	writeFile(t, filepath.Join(dir, "iptables-"+string(backend)), "#!/bin/sh\necho iptables v"+version+"\n")
	t.Setenv("PATH", dir+":"+os.Getenv("PATH"))
}

func TestVersion(t *testing.T) {
	for _, backend := range host.Backends {
		installed := strings.TrimPrefix(strings.Fields(shell(t, fmt.Sprintf("iptables-%s --version", backend)))[1], "v")
		expect(t, examineWith(t, Overrides{Backend: backend}, "iptables"), Pass,
			fmt.Sprintf("iptables-%s is version %s.", backend, installed))
	}
	for _, c := range []struct {
		backend iptrestore.Backend
		version string
		want    Result
	}{
		{iptrestore.NFT, "1.8.2", Fail}, {iptrestore.NFT, "1.8.3", Pass}, {iptrestore.NFT, "1.8.10", Pass},
		{iptrestore.Legacy, "1.4.21", Fail}, {iptrestore.Legacy, "1.8.4", Warn}, {iptrestore.Legacy, "1.8.6", Pass},
	} {
		pretendVersion(t, c.backend, c.version)
		expect(t, examineWith(t, Overrides{Backend: c.backend}, "iptables"), c.want, c.version)
	}
}

func TestMissingPrograms(t *testing.T) {
	for _, dir := range []string{"/usr/local/sbin", "/usr/sbin"} {
		program := filepath.Join(dir, "xtables-nft-multi")
		if _, err := os.Stat(program); err == nil {
			must(t, unix.Mount("/dev/null", program, "", unix.MS_BIND, ""))
			t.Cleanup(func() { must(t, unix.Unmount(program, 0)) })
		}
	}
	expect(t, examineWith(t, Overrides{Backend: iptrestore.NFT}, "iptables"), Fail, "programs are missing",
		"iptables-nft")
	expect(t, examineWith(t, Overrides{Backend: iptrestore.NFT}, "kernel-matches"), CouldNotCheck, "iptables-nft")
}

// hideExtension leaves iptables every extension but one.
func hideExtension(t *testing.T, name string) {
	libraries, err := filepath.Glob("/usr/lib*/xtables/*.so")
	must(t, err)
	multiarch, err := filepath.Glob("/usr/lib/*/xtables/*.so")
	must(t, err)
	dir := t.TempDir()
	for _, library := range append(libraries, multiarch...) {
		if filepath.Base(library) != "libxt_"+name+".so" {
			must(t, os.Symlink(library, filepath.Join(dir, filepath.Base(library))))
		}
	}
	t.Setenv("XTABLES_LIBDIR", dir)
}

func TestMatches(t *testing.T) {
	addChain(t, "iptables-legacy", "filter", "KUBE-KUBELET-CANARY")
	for _, backend := range host.Backends {
		t.Run(string(backend), func(t *testing.T) {
			holdLock(t)
			expect(t, examineWith(t, Overrides{Backend: backend}, "kernel-matches"), Pass)
			hideExtension(t, "recent")
			outcome := examineWith(t, Overrides{Backend: backend}, "kernel-matches")
			expect(t, outcome, Warn)
			expectDetails(t, outcome, "recent (IPv4): Services work without ClientIP affinity")
			hideExtension(t, "addrtype")
			expect(t, examineWith(t, Overrides{Backend: backend}, "kernel-matches"), Fail, "addrtype is needed")
		})
	}
	t.Run("an old iptables would wait for the lock", func(t *testing.T) {
		holdLock(t)
		pretendVersion(t, iptrestore.Legacy, "1.8.4")
		expect(t, examineWith(t, Overrides{Backend: iptrestore.Legacy}, "kernel-matches"), CouldNotCheck, "would wait")
	})
}

func TestBackend(t *testing.T) {
	expect(t, examine(t, "backend"), Pass, "is nft; no kubelet")
	addChain(t, "ip6tables-legacy", "mangle", "KUBE-IPTABLES-HINT")
	expect(t, examine(t, "backend"), Pass, "is legacy, like the kubelet's")

	t.Run("told to use the other", func(t *testing.T) {
		start(t, standIn(t, "sluice", "--iptables-backend=nft"))
		expect(t, examine(t, "backend"), Fail, "is nft, but the kubelet's is legacy",
			"--cleanup --iptables-backend=nft")
	})
	t.Run("writes to the other", func(t *testing.T) {
		addChain(t, "iptables-nft", "filter", "KUBE-SERVICES")
		addChain(t, "iptables-nft", "nat", "KUBE-SERVICES")
		start(t, standIn(t, "kube-proxy"))
		expect(t, examine(t, "backend"), Fail, "is nft, but the kubelet's is legacy")
		expect(t, examine(t, "leftover-rules"), Pass) // They are in use.
	})
}

func TestLeftovers(t *testing.T) {
	addChain(t, "iptables-nft", "nat", "KUBE-SERVICES")
	expect(t, examine(t, "leftover-rules"), Pass)
	expectDetails(t, examineWith(t, Overrides{Backend: iptrestore.Legacy}, "leftover-rules"), "iptables-nft (IPv4)")

	addChain(t, "ip6tables-legacy", "nat", "KUBE-SERVICES")
	change(t, "nft add table ip kube-proxy; nft add chain ip kube-proxy services", "nft delete table ip kube-proxy")
	holdLock(t)
	outcome := examine(t, "leftover-rules")
	expect(t, outcome, Fail, "nft delete table ip kube-proxy", "sluice --cleanup --iptables-backend=legacy")
	expectDetails(t, outcome, "nftables table ip kube-proxy", "iptables-legacy (IPv6)")

	start(t, standIn(t, "kube-proxy", "--proxy-mode=nftables"))
	expectDetails(t, examine(t, "leftover-rules"), "iptables-nft (IPv4)", "iptables-legacy (IPv6)")
}
