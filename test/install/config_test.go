package install

import (
	"fmt"
	"strings"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/kube-proxy/config/v1alpha1"
	"sigs.k8s.io/yaml"
)

func TestTheChartTakesAWholeConfiguration(t *testing.T) {
	const given = `{mode: nftables, nodePortAddresses: [192.0.2.0/24], healthzBindAddress: "127.0.0.1:10300",
  clusterCIDR: "", conntrack: {maxPerCore: 0, min: 2000000}, oomScoreAdj: null,
  clientConnection: {kubeconfig: /var/lib/kube-proxy/kubeconfig.conf, qps: 7}}`
	var want v1alpha1.KubeProxyConfiguration
	must(t, yaml.UnmarshalStrict([]byte(given), &want))
	want.APIVersion, want.Kind = "kubeproxy.config.k8s.io/v1alpha1", "KubeProxyConfiguration"
	want.ClusterCIDR, want.OOMScoreAdj, want.ClientConnection.Kubeconfig = "10.244.0.0/16", new(int32(-997)), ""

	const values = "apiServer: {host: api}\nclusterCIDR: 10.244.0.0/16\nconfig: "
	for _, config := range []string{given, fmt.Sprintf("%q", given)} {
		objects, err := render(t, chart, values+config)
		must(t, err)
		var file corev1.ConfigMap
		var got v1alpha1.KubeProxyConfiguration
		var ds appsv1.DaemonSet
		must(t, yaml.UnmarshalStrict(objects["ConfigMap"], &file))
		must(t, yaml.UnmarshalStrict([]byte(file.Data["config.yaml"]), &got))
		must(t, yaml.UnmarshalStrict(objects["DaemonSet"], &ds))
		same(t, "configuration", got, want)

		pod := ds.Spec.Template.Spec
		const flag = "--config=/etc/sluice/config.yaml"
		same(t, "init flags", pod.InitContainers[0].Args, []string{"--init-only", flag})
		same(t, "flags", pod.Containers[0].Args, []string{"--hostname-override=$(NODE_NAME)", flag})
		same(t, "volume", pod.Volumes[0].ConfigMap.Name, file.Name)
		probe := pod.Containers[0].ReadinessProbe.HTTPGet
		same(t, "probe", probe.Host+":"+probe.Port.String(), want.HealthzBindAddress)

		other := daemonSet(t, chart, values+strings.Replace(config, "192.0.2.", "198.51.100.", 1))
		if other.Spec.Template.Annotations["sluice/config"] == ds.Spec.Template.Annotations["sluice/config"] {
			t.Error("another configuration would not roll the pods")
		}
	}
}
