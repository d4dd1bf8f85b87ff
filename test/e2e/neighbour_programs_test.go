//go:build neighbours

package e2e

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/sluice/sluice/test/lab"
)

// built returns the path of something that hack/neighbours-build.sh makes.
func (w *world) built(name string) string {
	w.Helper()
	cache, err := os.UserCacheDir()
	w.must(err)
	path := filepath.Join(cache, "sluice/neighbours/bin", name)
	if _, err := os.Stat(path); err != nil {
		w.Fatalf("%v; hack/neighbours-build.sh makes it", err)
	}
	return path
}

// A program is a command of hack/neighbours-build.sh.
type program struct {
	name      string
	args, env []string
}

// startProgram runs a program on a node or in one of its pods, until the scenario ends. A failure shows its log.
func (w *world) startProgram(node *lab.Node, in *lab.Namespace, p program) *lab.Process {
	w.Helper()
	tools, err := node.PlainTools(w.backend)
	w.must(err)
	cmd := node.Command(w.built(p.name), p.args...)
	cmd.Env = slices.Concat(cmd.Env, p.env, []string{"PATH=" + tools + ":" + os.Getenv("PATH")})
	process, err := in.Start(cmd, node.Dir)
	w.must(err)
	w.Cleanup(func() {
		process.Kill()
		if w.Failed() {
			w.Logf("%s on %s logged:\n%s", p.name, in.Name, process.LogTail(15))
		}
	})
	return process
}

// file writes a file that lasts as long as the scenario, and returns its path.
func (s *site) file(name, text string) string {
	s.Helper()
	path := filepath.Join(s.TempDir(), name)
	s.must(os.WriteFile(path, []byte(text), 0o600))
	return path
}

// askSegmentFor makes the outside client ask who has these addresses, where it would send them to node a.
func (s *site) askSegmentFor(addresses ...lab.IPs) {
	s.Helper()
	for _, ips := range addresses {
		for _, ip := range ips.Strings() {
			_, err := s.outside.Output(exec.Command("ip", "route", "add", ip, "dev", "eth0"))
			s.must(err)
		}
	}
}

// seenAs has, for each backend, the client's address as that backend should see it.
type seenAs map[*lab.Namespace]lab.IPs

// seen checks that these backends answer and no others, and what they see of the client.
func seen(from *lab.Namespace, to target, want seenAs) (err error) {
	for _, request := range to.requests() {
		addresses := map[string]netip.Addr{}
		for backend, ips := range want {
			addresses[backend.Name] = ips[lab.FamilyOf(request.To.Addr())]
		}
		err = errors.Join(err, seenBy(from, request, addresses))
	}
	return err
}

func seenBy(from *lab.Namespace, request lab.Request, want map[string]netip.Addr) error {
	// The least finds a stray backend; the most gives each wanted one its turn.
	const least, most = 4, 200
	answered := map[string]bool{}
	for i := 0; i < least || len(answered) < len(want); i++ {
		result := from.Ask(request)
		if result.Outcome != lab.Served || result.Source != want[result.Backend] {
			return fmt.Errorf("%s to %s was %s, want %v", from.Name, request, result, want)
		}
		if i == most {
			return fmt.Errorf("%s to %s: only %v ever answered, want %v", from.Name, request, answered, want)
		}
		answered[result.Backend] = true
	}
	return nil
}

func (s *site) expectSeen(from *lab.Namespace, to target, want seenAs) {
	s.Helper()
	if err := seen(from, to, want); err != nil {
		s.Error(err)
	}
}

// awaitSeen is expectSeen for what another program is still setting up.
func (s *site) awaitSeen(from *lab.Namespace, to target, want seenAs) {
	s.Helper()
	for family := range to.ips { // A short try first, since a lost one takes long in a guest.
		request := lab.Request{To: to.ips.Port(family, to.port), From: to.sources[family], Timeout: deniedWait}
		s.eventually(func() error { return from.Ask(request).Err })
	}
	s.eventually(func() error { return seen(from, to, want) })
}

// deniedWait is how long a client waits for an answer that should not come.
const deniedWait = 500 * time.Millisecond

// connectInTurn is a lighter connect: one stream goes through all requests.
func (l load) connectInTurn(from *lab.Namespace, targets ...target) {
	l.inTurn("new from "+from.Name, targets, from.Ask)
}

func (l load) inTurn(name string, targets []target, ask func(lab.Request) lab.Result) {
	var requests []lab.Request
	for _, to := range targets {
		requests = append(requests, to.requests()...)
	}
	turn := 0
	l.add(name, func() lab.Result {
		request := requests[turn%len(requests)]
		turn++
		result := ask(request)
		if result.Err != nil {
			result.Err = fmt.Errorf("%s at %s: %w", request, time.Now().Format("15:04:05.000"), result.Err)
		}
		return result
	})
}

// patchNode merges JSON into a Node's metadata.
func (s *site) patchNode(node *lab.Node, metadata string) {
	s.Helper()
	_, err := controlPlane.Client.CoreV1().Nodes().
		Patch(s.Context(), node.Name, types.MergePatchType, []byte(`{"metadata": `+metadata+`}`), metav1.PatchOptions{})
	s.must(err)
}
