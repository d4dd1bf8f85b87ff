package lab

import (
	"cmp"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
)

// Backend is where a proxy keeps its rules: an iptables backend, or nftables.
type Backend string

// The backends.
const (
	NFT      Backend = "nft"
	Legacy   Backend = "legacy"
	NFTables Backend = "nftables"
)

// Backends lists all three, and IPTablesBackends those of iptables.
var (
	Backends         = []Backend{NFT, Legacy, NFTables}
	IPTablesBackends = []Backend{NFT, Legacy}
)

// Tool names a backend's iptables program; suffix is "", "-save" or "-restore".
// Beside nftables, other programs use iptables-nft.
func (b Backend) Tool(family Family, suffix string) string {
	if b == NFTables {
		b = NFT
	}
	return toolPrefix(family) + "-" + string(b) + suffix
}

func toolPrefix(family Family) string {
	if family == IPv6 {
		return "ip6tables"
	}
	return "iptables"
}

// PlainTools returns a folder in which "iptables" and its kin mean one backend,
// as upstream's image arranges it.
func (n *Node) PlainTools(backend Backend) (string, error) {
	dir, err := os.MkdirTemp(n.Dir, "path")
	if err != nil {
		return "", err
	}
	for _, family := range Families {
		for _, suffix := range []string{"", "-save", "-restore"} {
			target, err := exec.LookPath(backend.Tool(family, suffix))
			if err != nil {
				return "", err
			}
			if err := os.Symlink(target, filepath.Join(dir, toolPrefix(family)+suffix)); err != nil {
				return "", err
			}
		}
	}
	return dir, nil
}

// LockPath is the node's own xtables lock.
func (n *Node) LockPath() string { return filepath.Join(n.Dir, "xtables.lock") }

// Command prepares a command with the node's xtables lock and admin socket in
// its environment. Run it with Output or Start.
func (n *Node) Command(name string, args ...string) *exec.Cmd {
	cmd := exec.Command(name, args...)
	cmd.Env = append(os.Environ(),
		"XTABLES_LOCKFILE="+n.LockPath(),
		"SLUICE_ADMIN_SOCKET="+filepath.Join(n.Dir, "admin.sock"))
	return cmd
}

// Run runs a Command on the node and returns its standard output.
func (n *Node) Run(name string, args ...string) (string, error) {
	return n.Output(n.Command(name, args...))
}

// IPTables runs one iptables command on the node, waiting for the lock.
func (n *Node) IPTables(backend Backend, family Family, args ...string) (string, error) {
	return n.Run(backend.Tool(family, ""), append([]string{"-w", "60"}, args...)...)
}

// Rules are the chain (":NAME POLICY") and rule ("-A NAME ...") lines of a
// table, without counters. Chains are sorted by name; their rules keep their order.
type Rules []string

var chainCounters = regexp.MustCompile(` \[\d+:\d+\]$`)

// Rules reads one table. On nftables, "nat" also has the proxy's own table.
func (n *Node) Rules(backend Backend, family Family, table string) (rules Rules, err error) {
	if backend == NFTables && table == "nat" {
		rules, err = n.proxyTable(family)
		if err != nil {
			return nil, err
		}
	}
	saved, err := n.Run(backend.Tool(family, "-save"), "-t", table)
	for line := range strings.SplitSeq(saved, "\n") {
		if strings.HasPrefix(line, ":") || strings.HasPrefix(line, "-A ") {
			rules = append(rules, chainCounters.ReplaceAllString(line, ""))
		}
	}
	slices.SortStableFunc(rules, func(a, b string) int { return cmp.Compare(chainOf(a), chainOf(b)) })
	return rules, err
}

func chainOf(line string) string {
	name, _, _ := strings.Cut(strings.TrimPrefix(strings.TrimPrefix(line, ":"), "-A "), " ")
	return name
}

// Matching returns the lines that match a regular expression.
func (r Rules) Matching(pattern string) Rules {
	re := regexp.MustCompile(pattern)
	return slices.DeleteFunc(slices.Clone(r), func(line string) bool { return !re.MatchString(line) })
}

func (r Rules) String() string { return strings.Join(r, "\n") }
