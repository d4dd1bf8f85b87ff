package otherproxy

import (
	"debug/buildinfo"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/prometheus/procfs"

	"github.com/sluice/sluice/pkg/report"
)

// upstreamPackage is in the build information of kube-proxy's binary. The name
// alone says nothing, since Sluice and wrapper scripts run under it too.
const upstreamPackage = "k8s.io/kubernetes/cmd/kube-proxy"

// oneOffFlags make kube-proxy do one thing and exit.
var oneOffFlags = []string{"--cleanup", "--init-only", "--write-config-to", "--version", "--help", "-h"}

// findProcess sees only this PID namespace: in a pod, usually nothing.
func findProcess() *report.OtherProxy {
	procs, _ := procfs.AllProcs() // What cannot be read is no evidence, here and below.
	for _, p := range procs {
		if name, _ := p.Comm(); strings.HasPrefix(name, kubeProxy) && isKubeProxyHere(p) {
			return &report.OtherProxy{Name: kubeProxy, Evidence: fmt.Sprintf("it runs as pid %d", p.PID)}
		}
	}
	return nil
}

func isKubeProxyHere(p procfs.Proc) bool {
	theirs, theirErr := os.Stat(fmt.Sprintf("/proc/%d/ns/net", p.PID))
	ours, ourErr := os.Stat("/proc/thread-self/ns/net")
	if theirErr != nil || ourErr != nil || !os.SameFile(theirs, ours) {
		return false
	}
	status, statusErr := p.NewStatus()
	args, argsErr := p.CmdLine()
	if statusErr != nil || argsErr != nil || !trusted(int(status.UIDs[1])) || slices.ContainsFunc(args, isOneOff) {
		return false
	}
	build, err := buildinfo.ReadFile(fmt.Sprintf("/proc/%d/exe", p.PID))
	return err == nil && build.Path == upstreamPackage
}

func isOneOff(arg string) bool {
	flag, value, _ := strings.Cut(arg, "=")
	return slices.Contains(oneOffFlags, flag) && value != "false"
}
