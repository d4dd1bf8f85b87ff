package e2e

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/sluice/sluice/test/lab"
)

// wrap puts a script into dir that runs some shell code before a family's
// iptables-restore, which is "$real" there. Use dir as ProxyOptions.PathFirst.
func (w *world) wrap(dir string, family lab.Family, code string) {
	w.Helper()
	tool := w.backend.Tool(family, "-restore")
	path, err := exec.LookPath(tool)
	w.must(err)
	script := fmt.Sprintf("#!/bin/sh\nreal='%s'\n%s\nexec \"$real\" \"$@\"\n", path, code)
	upstreamsName := strings.Replace(tool, "-"+string(w.backend), "", 1)
	for _, name := range []string{tool, upstreamsName} {
		w.must(lab.WriteScript(filepath.Join(dir, name), script))
	}
}

// A fault does something to a proxy's writes while it is on. Start the proxy with
// its dir as ProxyOptions.PathFirst.
type fault struct {
	w   *world
	dir string
}

func (f fault) on()  { f.w.must(os.WriteFile(filepath.Join(f.dir, "on"), nil, 0o600)) }
func (f fault) off() { f.w.must(os.Remove(filepath.Join(f.dir, "on"))) }

func (f fault) has(file string) bool {
	_, err := os.Stat(filepath.Join(f.dir, file))
	return !errors.Is(err, fs.ErrNotExist)
}

// newFaultOf makes a fault on any data plane. On iptables it runs shell code in
// place of iptables-restore, with the fault's folder as "$dir". On nftables it
// shows each transaction to intercept.
func (w *world) newFaultOf(families []lab.Family, code string, intercept func(fault, *lab.Transaction)) fault {
	w.Helper()
	f := fault{w, w.TempDir()}
	if w.backend == lab.NFTables {
		w.interceptors[f.dir] = func(t *lab.Transaction) {
			if slices.Contains(families, t.Family) && f.has("on") {
				intercept(f, t)
			}
		}
		return f
	}
	for _, family := range families {
		w.wrap(f.dir, family, fmt.Sprintf("dir='%s'\nif [ -e \"$dir/on\" ]; then\n%s\nfi", f.dir, code))
	}
	return f
}

// newFault makes the writes to one family fail, for a cause that is no Service's.
func (w *world) newFault(family lab.Family) fault {
	return w.newFaultOf([]lab.Family{family}, `echo 'injected fault' >&2; exit 4`,
		func(_ fault, t *lab.Transaction) { t.Fail(unix.ENOMEM) })
}

// newFalseFailure makes one write to IPv4 commit and then fail. Later ones only fail.
func (w *world) newFalseFailure() fault {
	const code = `if [ ! -e "$dir/committed" ]; then
			input=$(cat); printf '%s\n' "$input" | "$real" "$@" || exit
			case "$input" in *"
-"[AID]" "*) touch "$dir/committed" ;; *) exit ;; esac
		fi
		echo 'injected fault' >&2; exit 4`
	return w.newFaultOf([]lab.Family{lab.IPv4}, code, func(f fault, t *lab.Transaction) {
		if !f.has("committed") {
			f.check(errors.Join(t.Send(), os.WriteFile(filepath.Join(f.dir, "committed"), nil, 0o600)))
		}
		t.Fail(unix.EIO)
	})
}

// newFaultInServices fails only the writes to IPv4 that give a Service a pod, so
// that the proxy can still start and read.
func (w *world) newFaultInServices(pod *lab.Pod) fault {
	const code = `input=$(cat)
		case "$input" in *"-A KUBE-SVC-"*) kill -9 $$ ;; esac
		printf '%s\n' "$input" | "$real" "$@"; exit`
	return w.newFaultOf([]lab.Family{lab.IPv4}, code, func(_ fault, t *lab.Transaction) {
		if slices.ContainsFunc(t.Messages, leadingTo(pod).inMessage) {
			t.Fail(unix.ENOMEM)
		}
	})
}

// check is must for the goroutine that intercepts.
func (f fault) check(err error) {
	if err != nil {
		f.w.Log("a fault was not injected:", err) // The proxy may have been interrupted, and then sends again.
	}
}

// A poison picks rules: by a pattern for the DNAT rules of iptables, and by a test
// for the messages of nftables.
type poison struct {
	pattern   string
	inMessage func([]byte) bool
}

// leadingTo picks what leads to a pod.
func leadingTo(pod *lab.Pod) poison {
	var patterns []string
	for _, family := range lab.Families {
		patterns = append(patterns, regexp.QuoteMeta(pod.IPs.Port(family, lab.TargetPort).String()))
	}
	return poison{strings.Join(patterns, "|"), func(message []byte) bool {
		const newElements = unix.NFT_MSG_NEWSETELEM
		has := func(family lab.Family) bool { return bytes.Contains(message, pod.IPs[family].AsSlice()) }
		return message[4] == newElements && slices.ContainsFunc(lab.Families, has)
	}}
}

// newPoison returns a fault that makes the kernel itself reject what a poison picks.
// The file "rejections" grows by a byte each time.
func (w *world) newPoison(p poison) fault {
	// The rule names a counter that does not exist.
	code := fmt.Sprintf(`sed -E '/^-[AIR] .*(%s)/s/-j DNAT/-m nfacct --nfacct-name missing &/' | "$real" "$@" && exit
		status=$?; echo >>"$dir/rejections"; exit $status`, p.pattern)
	return w.newFaultOf(lab.Families, code, func(f fault, t *lab.Transaction) {
		message := slices.IndexFunc(t.Messages, p.inMessage)
		if message < 0 {
			return
		}
		f.check(t.Spoil(message))
		count, err := os.OpenFile(filepath.Join(f.dir, "rejections"), os.O_CREATE|os.O_APPEND|os.O_WRONLY, 0o600)
		if err == nil {
			_, err = count.WriteString("\n")
			err = errors.Join(err, count.Close())
		}
		f.check(err)
	})
}

// withAffinity picks what gives affinity to the pods of a Service. The proxy's
// check at the start, whether the kernel has affinity at all, passes.
var withAffinity = poison{"--name KUBE-SEP-", func(message []byte) bool {
	forPods := func(cidr string) bool {
		return bytes.Contains(message, netip.MustParsePrefix(cidr).Addr().AsSlice()[:2])
	}
	return message[4] == unix.NFT_MSG_NEWSETELEM && bytes.Contains(message, []byte("token-endpoints-")) &&
		slices.ContainsFunc(strings.Split(lab.ClusterCIDR, ","), forPods)
}}
