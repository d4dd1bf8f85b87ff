// Package debian finds the kernels and tools of Debian's releases, which
// hack/deps.sh unpacks into the user's cache. Tests use them to meet the
// versions that real nodes have.
package debian

import (
	"fmt"
	"os"
	"path/filepath"
)

// Suite is a release of Debian, with the versions that it ships.
type Suite struct {
	Name, Linux, IPTables, NFT string
}

// The suites that tests meet.
var (
	Bullseye = Suite{Name: "bullseye", Linux: "5.10", IPTables: "1.8.7", NFT: "0.9.8"}
	Bookworm = Suite{Name: "bookworm", Linux: "6.1", IPTables: "1.8.9", NFT: "1.0.6"}
	Trixie   = Suite{Name: "trixie", Linux: "6.12", IPTables: "1.8.11", NFT: "1.1.3"}

	// Suites lists them, oldest first.
	Suites = []Suite{Bullseye, Bookworm, Trixie}
)

// WithLinux returns the suite that ships a kernel, such as "5.10".
func WithLinux(version string) (Suite, error) {
	var known []string
	for _, suite := range Suites {
		if suite.Linux == version {
			return suite, nil
		}
		known = append(known, suite.Linux)
	}
	return Suite{}, fmt.Errorf("no suite has Linux %q; there are %v", version, known)
}

// Bundle is a folder of unpacked packages.
type Bundle string

// Bin is a folder for PATH, with programs that run on any distribution.
func (b Bundle) Bin() string { return filepath.Join(string(b), "bin") }

// Program returns the path of a program in Bin.
func (b Bundle) Program(name string) string { return filepath.Join(b.Bin(), name) }

// Root has the packages' files where an installation would put them.
func (b Bundle) Root() string { return filepath.Join(string(b), "root") }

// Tools has nft, conntrack, ipset, and iptables under its backends' names:
// iptables-nft, ip6tables-legacy-save and so on.
func (s Suite) Tools() (Bundle, error) { return find("tools-"+s.Name, "debian") }

// Kernel has the file vmlinuz, and its modules in Root.
func (s Suite) Kernel() (Bundle, error) { return find("kernel-"+s.Name, "linux-"+s.Linux) }

// Neighbours has other programs that write a node's rules, in Root: the CNI
// plugins and firewalld. Its programs are python3 and dbus-daemon.
func Neighbours() (Bundle, error) { return find("neighbours", "debian") }

// UFW has that firewall, in Root.
func UFW() (Bundle, error) { return find("ufw", "daemons") }

// Docker has its daemon, in Root.
func Docker() (Bundle, error) { return find("docker", "daemons") }

// Keepalived has that daemon, in Root.
func Keepalived() (Bundle, error) { return find("keepalived", "daemons") }

func find(name, group string) (Bundle, error) {
	cache, err := os.UserCacheDir()
	if err != nil {
		return "", err
	}
	dir := filepath.Join(cache, "sluice", "debian", name)
	if _, err := os.Stat(dir); err != nil {
		return "", fmt.Errorf("run \"hack/deps.sh %s\" first: %w", group, err)
	}
	return Bundle(dir), nil
}
