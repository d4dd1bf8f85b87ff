// Package install tests what a user installs from: the chart, the kustomize base
// and the archives of a release. test/kind installs them in a real cluster.
package install

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"
)

const (
	root  = "../.."
	chart = root + "/cluster/chart"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func same[T any](t *testing.T, what string, got, want T) {
	t.Helper()
	if diff := cmp.Diff(want, got); diff != "" {
		t.Errorf("%s (-want +got):\n%s", what, diff)
	}
}

func read(t *testing.T, path ...string) string {
	t.Helper()
	data, err := os.ReadFile(filepath.Join(path...))
	must(t, err)
	return string(data)
}

func try(cmd *exec.Cmd) (string, error) {
	var stderr bytes.Buffer
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		err = fmt.Errorf("%s: %w\n%s%s", cmd, err, out, &stderr)
	}
	return string(out), err
}

func run(t *testing.T, name string, args ...string) string {
	t.Helper()
	out, err := try(exec.Command(name, args...))
	must(t, err)
	return out
}

// render returns the objects of a release "canary" in the namespace "net", by kind.
func render(t *testing.T, chart, values string) (map[string][]byte, error) {
	t.Helper()
	helm := exec.Command("helm", "template", "canary", chart, "--namespace=net", "--values=-")
	helm.Stdin = strings.NewReader(values)
	out, err := try(helm)
	objects := map[string][]byte{}
	for text := range strings.SplitSeq(out, "\n---\n") {
		var meta metav1.TypeMeta
		must(t, yaml.Unmarshal([]byte(text), &meta))
		objects[meta.Kind] = []byte(text + "\n")
	}
	return objects, err
}

func daemonSet(t *testing.T, chart, values string) (ds appsv1.DaemonSet) {
	t.Helper()
	objects, err := render(t, chart, values)
	must(t, err)
	must(t, yaml.UnmarshalStrict(objects["DaemonSet"], &ds))
	return ds
}

func TestTheKustomizeBaseIsRenderedFromTheChart(t *testing.T) {
	fresh := t.TempDir()
	run(t, root+"/hack/manifests.sh", fresh)
	for _, name := range []string{"rbac.yaml", "daemonset.yaml"} {
		same(t, name+`; run "make manifests"`, read(t, root, "cluster/standalone", name), read(t, fresh, name))
	}
	run(t, "helm", "lint", "--strict", chart, "--set=apiServer.host=api")
}

func TestValuesReachThePod(t *testing.T) {
	ds := daemonSet(t, chart, `
image: {repository: registry.example:5000/sluice, tag: "1.10"}
apiServer: {host: "fd00::1", port: 443}
clusterCIDR: 10.244.0.0/16,fd00:10::/56
mode: ipvs
dataplane: nftables
extraArgs: ["--v=2", "--x=a: #b"]
extraEnv: [{name: SLUICE_NODEPORT_HOLD, value: "off"}]
nodeSelector: {node-proxy: sluice}
podLabels: {team: net}
updateStrategy: {rollingUpdate: {maxSurge: 1, maxUnavailable: 0}}
monitoring: {podMonitor: {enabled: true}}
`)
	pod := ds.Spec.Template.Spec
	same(t, "name", ds.Namespace+"/"+ds.Name+" as "+pod.ServiceAccountName, "net/canary as canary")
	same(t, "labels", ds.Spec.Template.Labels,
		map[string]string{"app.kubernetes.io/name": "sluice", "app.kubernetes.io/instance": "canary", "team": "net"})
	same(t, "node selector", pod.NodeSelector, map[string]string{"kubernetes.io/os": "linux", "node-proxy": "sluice"})
	same(t, "surge", ds.Spec.UpdateStrategy.RollingUpdate.MaxSurge.IntValue(), 1)

	sysctls, sluice := pod.InitContainers[0], pod.Containers[0]
	args := []string{"--proxy-mode=ipvs", "--v=2", "--x=a: #b"}
	env := []corev1.EnvVar{{Name: "SLUICE_DATAPLANE", Value: "nftables"}, {Name: "SLUICE_NODEPORT_HOLD", Value: "off"}}
	same(t, "images", []string{sysctls.Image, sluice.Image},
		[]string{"registry.example:5000/sluice:1.10", "registry.example:5000/sluice:1.10"})
	same(t, "init flags", sysctls.Args, append([]string{"--init-only"}, args...))
	same(t, "init variables", sysctls.Env, env)
	same(t, "flags", sluice.Args[3:], append([]string{"--metrics-bind-address=0.0.0.0:10249"}, args...))
	same(t, "variables", sluice.Env[1:], append([]corev1.EnvVar{
		{Name: "CLUSTER_CIDR", Value: "10.244.0.0/16,fd00:10::/56"},
		{Name: "KUBERNETES_SERVICE_HOST", Value: "fd00::1"}, {Name: "KUBERNETES_SERVICE_PORT", Value: "443"},
	}, env...))
	same(t, "ports, which would keep a surging pod off the node", sluice.Ports, nil)

	plain := daemonSet(t, chart, "{apiServer: {host: api}, sysctls: {enabled: false}}")
	same(t, "init containers", plain.Spec.Template.Spec.InitContainers, nil)
}

func TestMonitoringHasTheShippedAlertsAndDashboard(t *testing.T) {
	objects, err := render(t, chart, `
apiServer: {host: api}
monitoring:
  podMonitor: {enabled: true, labels: {release: prometheus}}
  alerts: {enabled: true}
  dashboard: {enabled: true}
`)
	must(t, err)
	var rule struct{ Spec map[string]any }
	var alerts map[string]any
	must(t, yaml.Unmarshal(objects["PrometheusRule"], &rule))
	must(t, yaml.Unmarshal([]byte(read(t, root, "cluster/monitoring/alerts.yaml")), &alerts))
	same(t, "alerts", rule.Spec, alerts)

	var dashboard corev1.ConfigMap
	must(t, yaml.UnmarshalStrict(objects["ConfigMap"], &dashboard))
	same(t, "dashboard", dashboard.Data["sluice.json"], read(t, root, "cluster/monitoring/dashboard.json"))
	same(t, "Grafana's label", dashboard.Labels["grafana_dashboard"], "1")

	var monitor struct {
		Metadata metav1.ObjectMeta
		Spec     struct{ Selector *metav1.LabelSelector }
	}
	var ds appsv1.DaemonSet
	must(t, yaml.Unmarshal(objects["PodMonitor"], &monitor))
	must(t, yaml.Unmarshal(objects["DaemonSet"], &ds))
	same(t, "the PodMonitor's selector", monitor.Spec.Selector, ds.Spec.Selector)
	same(t, "the PodMonitor's label", monitor.Metadata.Labels["release"], "prometheus")
}

func TestBadValuesAreNamed(t *testing.T) {
	for values, want := range map[string]string{
		"{}":                                  "set apiServer.host",
		"apiServer: {host: 'https://api'}":    "/apiServer/host",
		"apiServer: {host: '10.0.0.1:6443'}":  "/apiServer/host",
		"apiServer: {host: api, port: 70000}": "/apiServer/port",
		"{apiServer: {host: api}, existingConfigMap: sluice}":            "set one or the others",
		"{apiServer: {host: api}, mode: ipvs, config: {mode: nftables}}": "mode and config.mode differ",
		"{apiServer: {host: api}, config: {kind: ConfigMap}}":            "not a ConfigMap",
		"{apiServer: {host: api}, config: config.conf}":                  "config is no KubeProxyConfiguration",
		"{apiServer: {host: api}, dataplane: ebpf}":                      "/dataplane",
		"{apiServer: {host: api}, dataPlane: nftables}":                  "dataPlane",
		"{apiServer: {host: api}, clusterCIDR: 10.244.0.0}":              "/clusterCIDR",
		"{apiServer: {host: api}, nodeSelector: {canary: true}}":         "/nodeSelector/canary",
		"{apiServer: {host: api}, image: {tag: 1.10}}":                   "/image/tag",
	} {
		if _, err := render(t, chart, values); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want an error with %q", values, err, want)
		}
	}
}
