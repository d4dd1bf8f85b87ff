package chaos

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"time"

	"github.com/sluice/sluice/test/lab"
)

const (
	// maxExplained bounds the disk and the time that evidence takes in a run that goes badly.
	maxExplained = 20
	// captureDelay is how long a packet may take to reach tcpdump's file.
	captureDelay = 2 * time.Second
)

// capture records the headers of the node's packets, on all its links, in a ring
// of files that holds the last few minutes.
func (w *world) capture(n *node) {
	w.must(os.Mkdir(n.captureDir(), 0o700))
	cmd := exec.Command("tcpdump", "-i", "any", "-n", "-s", "128", "-B", "8192", "-Z", "root",
		"-C", "10", "-W", "4", "-w", filepath.Join(n.captureDir(), n.Name+".pcap"),
		fmt.Sprintf("not host %s and not host 127.0.0.1", lab.APIAddress))
	tcpdump, err := n.Start(cmd, n.Dir)
	w.must(err)
	w.t.Cleanup(tcpdump.Kill)
	w.must(lab.Eventually(w.t.Context(), patience, func() error {
		if log := tcpdump.Log(); !strings.Contains(log, "listening on") {
			return fmt.Errorf("tcpdump has not started on %s: %s", n.Name, log)
		}
		return nil
	}))
}

func (n *node) captureDir() string { return filepath.Join(n.Dir, "capture") }

// evidence says what became of a client's request through a node: its conntrack
// entries, its sockets and its packets. Call it at once, since entries expire.
// All that it looked at stays in a folder that outlives the run.
func (w *world) evidence(through *node, client netip.AddrPort) string {
	if w.failures.Add(1) > maxExplained {
		return "too many requests have failed to keep evidence of each"
	}
	dir, err := os.MkdirTemp("", "sluice-chaos-request-")
	if err != nil {
		return err.Error()
	}
	// What changes soonest is read first.
	entries := map[*node]string{through: report(through.Namespace, "conntrack", "-L")}
	ports := portsOf(client.Port(), entries[through])
	mentions := regexp.MustCompile(`(?m)^.*[=:](` + strings.Join(ports, "|") + `)\b.*\n`)
	var found strings.Builder
	for _, n := range w.nodes {
		if n != through {
			entries[n] = report(n.Namespace, "conntrack", "-L")
		}
		state := entries[n] + report(n.server.Namespace, "ss", "-tanH")
		fmt.Fprintf(&found, "entries on %s, and its server's sockets:\n", n.Name)
		found.WriteString(strings.Join(mentions.FindAllString(state, -1), ""))
		state += report(n.Namespace, "conntrack", "-S") + report(n.Namespace, "nstat", "-as")
		state += report(n.server.Namespace, "nstat", "-as")
		err = errors.Join(err, os.WriteFile(filepath.Join(dir, n.Name+".txt"), []byte(state), 0o600))
	}
	time.Sleep(captureDelay)
	for _, n := range w.nodes {
		err = errors.Join(err, os.CopyFS(dir, os.DirFS(n.captureDir())))
	}
	for _, n := range w.nodes {
		files, _ := filepath.Glob(filepath.Join(dir, n.Name+".pcap*")) // The pattern is well formed.
		fmt.Fprintf(&found, "packets on %s:\n", n.Name)
		for _, file := range files {
			// The newest file ends in the middle of a packet, which tcpdump calls an error.
			packets, _ := n.Run("tcpdump", "-nS", "-r", file, "port "+strings.Join(ports, " or "))
			found.WriteString(packets)
		}
	}
	if err != nil {
		fmt.Fprintln(&found, "some evidence is missing:", err)
	}
	return found.String() + "the captures, the whole tables and the kernel's counters are in " + dir
}

// portsOf returns a client's port, and those that conntrack's entries translate it to.
func portsOf(client uint16, entries string) []string {
	ports := []string{fmt.Sprint(client)}
	translation := regexp.MustCompile(fmt.Sprintf(` sport=%d .* dport=(\d+)`, client))
	for _, match := range translation.FindAllStringSubmatch(entries, -1) {
		ports = append(ports, match[1])
	}
	return ports
}

// report returns a command's output, or why it has none.
func report(ns *lab.Namespace, name string, args ...string) string {
	output, err := ns.Output(exec.Command(name, args...))
	if err != nil {
		return fmt.Sprintln(err)
	}
	return output
}
