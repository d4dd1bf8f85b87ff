package e2e

import (
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	"github.com/sluice/sluice/test/lab"
)

// kindConfig has the shape of the file that kubeadm writes for kind: zero values
// that stand for defaults, and a key that no proxy knows.
const kindConfig = `apiVersion: kubeproxy.config.k8s.io/v1alpha1
kind: KubeProxyConfiguration
metadata: {name: config}
bindAddress: 0.0.0.0
clientConnection: {acceptContentTypes: "", burst: 0, contentType: "", kubeconfig: %q, qps: 0}
clusterCIDR: %q
configSyncPeriod: 0s
conntrack: {maxPerCore: 0, min: null, tcpCloseWaitTimeout: null, tcpEstablishedTimeout: null, udpTimeout: 0s}
detectLocalMode: ""
healthzBindAddress: ""
hostnameOverride: ""
iptables: {localhostNodePorts: null, masqueradeAll: false, masqueradeBit: null, minSyncPeriod: 0s, syncPeriod: 0s}
logging: {flushFrequency: 0, verbosity: 0}
metricsBindAddress: ""
mode: ""
nodePortAddresses: null
oomScoreAdj: 0
`

// withConfig runs the proxy on kindConfig, after replacements in old, new pairs.
func (w *world) withConfig(replacements ...string) lab.ProxyOptions {
	w.Helper()
	path := filepath.Join(w.TempDir(), "config.conf")
	w.save(path,
		strings.NewReplacer(replacements...).Replace(fmt.Sprintf(kindConfig, w.view.Kubeconfig, lab.ClusterCIDR)))
	options := w.options("--config=" + path)
	options.Kubeconfig = ""
	return options
}

func TestTheConfigFileBeatsFlagsButForTheNodesName(t *testing.T) {
	scenario(t, func(w *world) {
		web := w.service("web", ready(w.a1, w.b1), asNodePort, externalLocal)
		options := w.withConfig()
		options.Flags = append(options.Flags, "--masquerade-all")
		w.startOn(w.a, options)

		w.expect(w.client, clusterIP(web), servedBy(w.a1, w.b1))
		w.expect(w.outside, clusterIP(web), masqueradedTo(w.a1, w.b1))
		w.expect(w.outside, nodePort(w.a, web), servedBy(w.a1))
	})
}

func TestOwnOptionsWorkBesideAConfigFile(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		port := nodePort(w.a, w.service("web", ready(w.b1), asNodePort))
		options := w.withConfig()
		options.Env = []string{"SLUICE_NODEPORT_HOLD=off"}
		w.startOn(w.a, options)
		w.must(w.checkHeld(port.port, false))

		options.Flags = append(options.Flags, "--nodeport-hold=reserve")
		w.startOn(w.a, options)
		w.must(w.checkHeld(port.port, true))
	})
}

func TestAWrongValueTouchesNoRule(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		web := w.service("web", ready(w.b1))
		w.startOn(w.a, w.upstreamOptions())
		rules := w.tables("mangle", "nat", "filter")

		for field, replacement := range map[string][]string{
			"masqueradeBit": {"masqueradeBit: null", "masqueradeBit: 32"},
			"clusterCIDR":   {lab.ClusterCIDR, "10.244.0.0/33"},
			"mode":          {`mode: ""`, "mode: userspace"},
		} {
			proxy := w.launch(w.a, w.withConfig(replacement...))
			code, err := proxy.Wait(patience)
			w.must(err)
			if code == 0 || !strings.Contains(proxy.LogTail(3), field) {
				w.Errorf("%s gave exit code %d, want a failure that names %s", replacement[1], code, field)
			}
		}
		w.awaitTables(rules, "mangle", "nat", "filter")
		w.expect(w.client, clusterIP(web), servedBy(w.b1))
	})
}
