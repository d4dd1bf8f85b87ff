package chaos

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/sluice/sluice/test/lab"
)

// maxExplained bounds the disk and the time that evidence takes in a run that goes badly.
const maxExplained = 20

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
	entries := report(through.Namespace, "conntrack", "-L")
	ports := portsOf(client.Port(), entries)
	var found strings.Builder
	for _, n := range w.nodes {
		state := entries
		if n != through {
			state = report(n.Namespace, "conntrack", "-L")
		}
		state += report(n.server.Namespace, "ss", "-tanH")
		lines := slices.Concat(slices.Collect(strings.Lines(state)), n.capture.lines())
		missed, statsErr := n.capture.missed()
		fmt.Fprintf(&found, "on %s (the capture has missed %d packets):\n", n.Name, missed)
		for _, line := range lines {
			if mentions(line, ports) {
				found.WriteString(line)
			}
		}
		all := strings.Join(lines, "") + report(n.Namespace, "conntrack", "-S") +
			report(n.Namespace, "nstat", "-as") + report(n.server.Namespace, "nstat", "-as")
		err = errors.Join(err, statsErr, os.WriteFile(filepath.Join(dir, n.Name+".txt"), []byte(all), 0o600))
	}
	if err != nil {
		fmt.Fprintln(&found, "some evidence is missing:", err)
	}
	return found.String() + "all entries, sockets and recent packets, and the kernel's counters, are in " + dir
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

func mentions(line string, ports []string) bool {
	return slices.ContainsFunc(ports, func(port string) bool {
		return strings.Contains(line, "port="+port+" ") || strings.Contains(line, ":"+port+" ") ||
			strings.HasSuffix(line, ":"+port+"\n")
	})
}

// report returns a command's output, or why it has none.
func report(ns *lab.Namespace, name string, args ...string) string {
	output, err := ns.Output(exec.Command(name, args...))
	if err != nil {
		return fmt.Sprintln(err)
	}
	return output
}

func TestEvidenceShowsWhereAPacketWasLost(t *testing.T) {
	w := &world{t: t}
	w.cluster = w.newCluster()
	n := &node{Node: w.cluster.Nodes[0]}
	w.nodes = []*node{n}
	var err error
	n.server, err = n.AddPod("server")
	w.must(err)
	w.capture(n)
	t.Setenv("TMPDIR", t.TempDir())

	for _, family := range lab.Families {
		_, err := n.IPTables(lab.NFT, family, "-P", "FORWARD", "DROP")
		w.must(err)
		to := n.server.IPs.Port(family, lab.TargetPort)
		client := w.cluster.Outside.Ask(lab.Request{To: to, Timeout: glance}).Client
		evidence := w.evidence(n, client)
		arrival := fmt.Sprintf("eth0 in  tcp %s > %s [SYN]", client, to)
		if !strings.Contains(evidence, arrival) || strings.Contains(evidence, " out ") {
			t.Errorf("want %q, and no packet that left, in:\n%s", arrival, evidence)
		}
	}
}
