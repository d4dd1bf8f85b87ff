package config

import (
	"strings"
	"testing"
)

const sampleKubeconfig = `apiVersion: v1
kind: Config
clusters: [{name: c, cluster: {server: "https://192.0.2.1:6443"}}]
users: [{name: u, user: {token: sample}}]
contexts: [{name: x, context: {cluster: c, user: u}}]
current-context: x
`

func TestRESTConfig(t *testing.T) {
	kubeconfig := "--kubeconfig=" + writeFile(t, sampleKubeconfig)
	for master, want := range map[string]string{
		"": "https://192.0.2.1:6443", "https://192.0.2.2": "https://192.0.2.2",
	} {
		got, err := mustLoad(t, kubeconfig, "--master="+master, "--kube-api-burst=3").RESTConfig()
		if err != nil {
			t.Fatal(err)
		}
		equal(t, "client", []string{got.Host, got.BearerToken, got.ContentType},
			[]string{want, "sample", "application/vnd.kubernetes.protobuf"})
		equal(t, "burst", got.Burst, 3)
	}
}

func TestWrongKubeconfigsNameTheCause(t *testing.T) {
	t.Setenv("KUBERNETES_SERVICE_HOST", "")
	edited := func(from, to string) string { return writeFile(t, strings.Replace(sampleKubeconfig, from, to, 1)) }
	for path, want := range map[string]string{
		"":                                     "or run in a pod",
		"/absent":                              "/absent: no such file",
		writeFile(t, ""):                       "it has no clusters",
		writeFile(t, header):                   "is no kubeconfig",
		edited("kind: Config", "kind: CONFIG"): "is no kubeconfig",
		edited("current-context: x", ""):       `current-context is "", but the contexts are ["x"]`,
		edited("name: c", "name: d"):           `context "x" uses the cluster "c", but the clusters are ["d"]`,
		edited("server:", "sever:"):            `no server found for cluster "c"`,
		edited("users:", "\tusers:"):           "line 4 is indented with a tab",
	} {
		_, err := mustLoad(t, "--kubeconfig="+path).RESTConfig()
		expectError(t, err, want)
	}
}
