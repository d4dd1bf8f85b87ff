package doctor

import (
	"bufio"
	"fmt"
	"net/netip"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sluice/sluice/pkg/iptrestore"
	"github.com/sluice/sluice/test/lab"
)

// standIn returns a process that has a proxy's command line and does nothing.
func standIn(t *testing.T, args ...string) *exec.Cmd {
	self, err := os.Executable()
	must(t, err)
	return &exec.Cmd{
		Path: self, Args: args, Env: []string{standInEnv + "=1", "PATH=" + os.Getenv("PATH")},
		SysProcAttr: &syscall.SysProcAttr{Pdeathsig: unix.SIGKILL},
	}
}

// contained returns a stand-in kube-proxy with mounts of its own, in which the
// files of dir are in /run.
func contained(t *testing.T, dir string, args ...string) *exec.Cmd {
	cmd := standIn(t)
	proxy := filepath.Join(t.TempDir(), "kube-proxy")
	must(t, os.Symlink(cmd.Path, proxy))
	cmd.Path = "/bin/sh"
	cmd.Args = append([]string{"sh", "-ec", `mount --bind "$0" /run; exec "$@"`, dir, proxy}, args...)
	cmd.SysProcAttr.Cloneflags = unix.CLONE_NEWNS
	return cmd
}

func start(t *testing.T, cmd *exec.Cmd) {
	out, err := cmd.StdoutPipe()
	must(t, err)
	must(t, cmd.Start())
	t.Cleanup(func() {
		must(t, cmd.Process.Kill())
		_ = cmd.Wait() // It reports the kill.
	})
	_, err = bufio.NewReader(out).ReadString('\n')
	must(t, err)
}

// forgetCredentials leaves only the running proxy's to be found.
func forgetCredentials(t *testing.T) {
	t.Setenv("KUBECONFIG", filepath.Join(t.TempDir(), "none"))
	t.Setenv("KUBERNETES_SERVICE_HOST", "")
}

// podFiles returns what a kubeadm proxy pod has, as seen below /run.
func podFiles(t *testing.T, user string) string {
	dir := t.TempDir()
	account := filepath.Join(dir, "secrets/kubernetes.io/serviceaccount")
	writeFile(t, filepath.Join(account, "token"), controlPlane.Config.BearerToken+"\n")
	writeFile(t, filepath.Join(account, "ca.crt"), string(controlPlane.Config.CAData))
	writeFile(t, filepath.Join(dir, "..data/config.conf"), `
apiVersion: kubeadm.k8s.io/v1beta4
kind: InitConfiguration
---
apiVersion: kubeproxy.config.k8s.io/v1alpha1
kind: KubeProxyConfiguration
mode: nftables
metadata: {name: config}
hostnameOverride: from-file
clusterCIDR: 10.244.0.0/16,fd00:10:244::/56
clientConnection: {kubeconfig: /run/kubeconfig.conf}
`)
	must(t, os.Symlink("/run/..data/config.conf", filepath.Join(dir, "config.conf")))
	writeFile(t, filepath.Join(dir, "kubeconfig.conf"), fmt.Sprintf(`
clusters: [{name: default, cluster: {server: %q, certificate-authority: secrets/kubernetes.io/serviceaccount/ca.crt}}]
users: [{name: default, user: %s}]
contexts: [{name: default, context: {cluster: default, user: default}}]
current-context: default
`, controlPlane.Config.Host, user))
	return dir
}

const tokenUser = "{tokenFile: /var/run/secrets/kubernetes.io/serviceaccount/token}"

func TestSettingsOfUpstreamKubeProxy(t *testing.T) {
	forgetCredentials(t)
	createNode(t, "worker", here)
	binary, err := lab.FindBinary("kube-proxy")
	must(t, err)
	// With no API server to talk to it waits for its Node, and writes no rule.
	proxy := exec.Command(binary, "--kubeconfig", controlPlane.ProxyKubeconfig, "--hostname-override=Worker",
		"--master=https://127.0.0.1:1",
		"--conntrack-max-per-core=0", "--oom-score-adj=0", "-v", "2")
	proxy.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: unix.SIGKILL}
	must(t, proxy.Start())
	defer func() { must(t, proxy.Process.Kill()); _ = proxy.Wait() }()

	want := fmt.Sprintf("kube-proxy (pid %d)", proxy.Process.Pid)
	must(t, lab.Eventually(t.Context(), time.Minute, func() error {
		if origin := discoverSettings(t.Context(), Overrides{}).origin; origin != want {
			return fmt.Errorf("the settings are from %s, want %s", origin, want)
		}
		return nil
	}))
	expect(t, examineWith(t, Overrides{}, "node-name"), CouldNotCheck, "127.0.0.1:1/api/v1/nodes/worker")
	expect(t, examine(t, "node-name"), Pass, "Node worker")
}

func TestSettingsOfAProxyInAContainer(t *testing.T) {
	forgetCredentials(t)
	createNode(t, "from-file", here)
	proxy := contained(t, podFiles(t, tokenUser), "--config=/run/config.conf", "--kubeconfig=/ignored",
		"--flag-of-a-later-release=1")
	start(t, proxy)
	expect(t, examineWith(t, Overrides{}, "node-name"), Pass, "Node from-file")
	s := discoverSettings(t.Context(), Overrides{})
	want := []netip.Prefix{netip.MustParsePrefix("10.244.0.0/16"), netip.MustParsePrefix("fd00:10:244::/56")}
	if !slices.Equal(s.clusterCIDRs, want) {
		t.Errorf("got the cluster CIDRs %v, want %v", s.clusterCIDRs, want)
	}
	if want := fmt.Sprintf("/proc/%d/root/run/xtables.lock", proxy.Process.Pid); s.lockPath != want {
		t.Errorf("got the lock %s, want %s", s.lockPath, want)
	}
}

func TestSettingsOfAProxyWithAServiceAccount(t *testing.T) {
	forgetCredentials(t)
	createNode(t, "from-flag", here)
	server, err := url.Parse(controlPlane.Config.Host)
	must(t, err)
	proxy := contained(t, podFiles(t, tokenUser), "--hostname-override", "from-flag")
	proxy.Env = append(proxy.Env, "KUBERNETES_SERVICE_HOST="+server.Hostname(),
		"KUBERNETES_SERVICE_PORT="+server.Port(), "SLUICE_IPTABLES_BACKEND=legacy")
	start(t, proxy)
	expect(t, examineWith(t, Overrides{}, "node-name"), Pass, "Node from-flag")
	for override, want := range map[iptrestore.Backend]iptrestore.Backend{
		"": iptrestore.Legacy, iptrestore.NFT: iptrestore.NFT, "auto": "",
	} {
		if got := discoverSettings(t.Context(), Overrides{Backend: override}).chosenBackend; got != want {
			t.Errorf("with the override %q the backend is %q, want %q", override, got, want)
		}
	}
}

func TestProxiesThatYieldNoCredentials(t *testing.T) {
	const plugin = "{exec: {apiVersion: client.authentication.k8s.io/v1, command: 'true', interactiveMode: Never}}"
	for phrase, proxy := range map[string]*exec.Cmd{
		"runs only in the proxy's container":  contained(t, podFiles(t, plugin), "--config=/run/config.conf"),
		"reads its Services from /manifests":  standIn(t, "sluice", "--manifests=/manifests"),
		"the proxy's configuration /missing":  standIn(t, "sluice", "--config=/missing"),
		"no API server is known":              standIn(t, "sluice"),
		"open /run/missing: no such file or ": standIn(t, "sluice", "--kubeconfig=/run/missing"),
	} {
		t.Run(phrase, func(t *testing.T) {
			start(t, proxy)
			expect(t, examineWith(t, Overrides{}, "node-name"), CouldNotCheck, phrase)
		})
	}
}

func TestOtherProcessesAreNoProxy(t *testing.T) {
	start(t, standIn(t, "sluice", "doctor", "--hostname-override=a"))
	start(t, standIn(t, "sluice", "--init-only", "--hostname-override=a"))
	start(t, standIn(t, "/go-runner", "kube-proxy", "--hostname-override=a"))
	otherNode := standIn(t, "kube-proxy", "--hostname-override=a")
	otherNode.SysProcAttr.Cloneflags = unix.CLONE_NEWNET
	start(t, otherNode)

	host, err := os.Hostname()
	must(t, err)
	if s := discoverSettings(t.Context(), Overrides{}); s.nodeName != strings.ToLower(host) {
		t.Errorf("got the node %s from %s, want the host name %s", s.nodeName, s.origin, host)
	}
	t.Setenv("KUBECONFIG", controlPlane.ProxyKubeconfig)
	expect(t, examineWith(t, Overrides{}, "orphaned-slices"), Pass)
}
