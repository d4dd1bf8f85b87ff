//go:build kind

package kind

import (
	"slices"
	"strings"
	"testing"
)

const (
	kubeconfigPath = "/var/lib/kube-proxy/kubeconfig.conf"
	logPath        = "/var/log/kube-proxy.log"
)

// checkInvocations starts the image as each installer does, in a container on
// the nodes' network, and wants it to write the cluster's rules there. kind's
// own invocation is the one that the swap uses.
func (c *cluster) checkInvocations(t *testing.T) {
	files := c.installerFiles(t)
	node := "--hostname-override=" + c.worker.name
	flags := []string{
		node, "--master=https://" + c.controlPlane.name + ":6443", "--kubeconfig=" + kubeconfigPath,
		"--cluster-cidr=" + podCIDR, "--oom-score-adj=-998", "--conntrack-max-per-core=0", "--v=2",
	}
	gkeFlags := strings.Join(flags, " ") + " --iptables-sync-period=1m --iptables-min-sync-period=10s" +
		" --ipvs-sync-period=1m --ipvs-min-sync-period=10s --detect-local-mode=NodeCIDR" +
		" --feature-gates=DynamicKubeletConfig=false,RotateKubeletServerCertificate=true"

	for _, installer := range []struct {
		name, backend string
		command       []string
		logsToFile    bool
	}{
		{"kubeadm", "nft", []string{"/usr/local/bin/kube-proxy", "--config=/var/lib/kube-proxy/config.conf", node},
			false},
		{"EKS", "legacy", []string{"kube-proxy", "--v=2", "--config=/var/lib/kube-proxy-config/config", node}, false},
		{"kops", "nft", append([]string{
			"/go-runner", "--log-file=" + logPath, "--also-stdout", "/usr/local/bin/kube-proxy",
		}, flags...), true},
		{"GKE", "legacy", []string{"/bin/sh", "-c", "exec kube-proxy " + gkeFlags + " 1>>" + logPath + " 2>&1"}, true},
	} {
		t.Run(installer.name+" on "+installer.backend, func(t *testing.T) {
			t.Parallel()
			id := c.startImage(t, files, installer.backend, installer.command)
			for _, family := range []struct{ tool, want string }{{"iptables", webIP}, {"ip6tables", "*nat"}} {
				eventually(t, func() error {
					rules := run(t, "docker", "exec", id, family.tool+"-"+installer.backend+"-save", "-t", "nat")
					return contains(rules, family.want)
				})
			}
			must(t, contains(run(t, "docker", "exec", id, "iptables-save", "-t", "nat"), webIP))
			must(t, contains(run(t, "docker", "exec", id, "sluice", "status"), installer.backend))
			if installer.logsToFile {
				run(t, "docker", "exec", id, "sh", "-c", "test -s "+logPath)
			}

			run(t, "docker", "stop", "-t", "60", id)
			if code := run(t, "docker", "wait", id); code != "0" {
				t.Errorf("exit code after SIGTERM: %s, want 0", code)
			}
		})
	}
	t.Run("Gardener's init container", func(t *testing.T) {
		t.Parallel()
		id := c.startImage(t, files, "nft", []string{"sh", "-e", "-c", initScript})
		if code := run(t, "docker", "wait", id); code != "0" {
			t.Errorf("exit code %s, want 0", code)
		}
	})
}

// initScript cleans up as Gardener does after a change of mode, and runs the
// other small tools that kube-proxy's image has.
const initScript = `
echo ipvs >/tmp/mode
old=$(cat /tmp/mode)
kube-proxy --v=2 --cleanup --config=/var/lib/kube-proxy-config/config --proxy-mode="$old"
grep ipvs /tmp/mode
wc -l /tmp/mode
rm /tmp/mode
sleep 0
modprobe --version
`

// installerFiles returns a tree for /var/lib with the configuration that
// kubeadm wrote, and a kubeconfig for kube-proxy's service account.
func (c *cluster) installerFiles(t *testing.T) string {
	dir := t.TempDir()
	config := kubectl(t, "-n", "kube-system", "get", "configmap/kube-proxy", "-o", `jsonpath={.data.config\.conf}`)
	writeFile(t, dir, "kube-proxy/config.conf", config)
	writeFile(t, dir, "kube-proxy-config/config", config)

	kubeconfig := "--kubeconfig=" +
		writeFile(t, dir, "kube-proxy/kubeconfig.conf", run(t, "kind", "get", "kubeconfig", "--internal"))
	token := kubectl(t, "-n", "kube-system", "create", "token", "kube-proxy")
	kubectl(t, kubeconfig, "config", "set-credentials", "kube-proxy", "--token", token)
	kubectl(t, kubeconfig, "config", "set-context", "--current", "--user", "kube-proxy")
	return dir
}

// startImage runs a command in the image, with the stand-alone pod's capabilities.
func (c *cluster) startImage(t *testing.T, files, backend string, command []string) (id string) {
	id = run(t, slices.Concat([]string{
		"docker", "create", "--label", c.name, "--network", "kind",
		"--cap-drop", "ALL", "--cap-add", "NET_ADMIN", "--cap-add", "NET_RAW",
		"--env", "SLUICE_IPTABLES_BACKEND=" + backend, "--entrypoint", command[0], c.sluiceImage,
	}, command[1:])...)
	t.Cleanup(func() {
		if t.Failed() {
			out, err := try("sh", "-c", `docker logs "$0" 2>&1; docker cp "$0:$1" - | tar -xO`, id, logPath)
			t.Logf("log (%v):\n%s", err, out)
		}
	})
	run(t, "docker", "cp", files+"/.", id+":/var/lib")
	run(t, "docker", "start", id)
	return id
}
