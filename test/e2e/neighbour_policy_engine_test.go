//go:build neighbours

package e2e

import (
	"errors"
	"net/url"
	"os"

	"github.com/sluice/sluice/test/lab"
)

// startPolicyEngine runs kube-network-policies on a node until the scenario ends. It knows the pods of createPod,
// and enforces nothing at first, so wait for a denial.
//
// It needs "nft queue", and so a guest. Scenarios there run one at a time, as they must: the engine knows pods
// by their addresses, which all worlds share.
func (w *world) startPolicyEngine(node *lab.Node) {
	w.Helper()
	if !inGuest {
		w.Fatal("the policy engine needs hack/guest.sh, with its path in SLUICE_TEST_FILES")
	}
	w.startProgram(node, node.Namespace, program{
		name: "kube-network-policies", env: w.serviceAccount(),
		args: []string{"--hostname-override=" + node.Name, "--disable-nri"},
	})
}

// createNetworkPolicy takes the YAML of its metadata and spec.
func (w *world) createNetworkPolicy(manifest string) {
	w.Helper()
	w.post("/apis/networking.k8s.io/v1/namespaces/"+w.namespace+"/networkpolicies", manifest)
}

// serviceAccount puts the lab's credentials where a pod has them, and returns the variables that go with them.
func (w *world) serviceAccount() []string {
	w.Helper()
	const dir = "/var/run/secrets/kubernetes.io/serviceaccount"
	server, err := url.Parse(controlPlane.Config.Host)
	w.must(errors.Join(err, os.MkdirAll(dir, 0o700),
		os.WriteFile(dir+"/token", []byte(controlPlane.Config.BearerToken), 0o600),
		os.WriteFile(dir+"/ca.crt", controlPlane.Config.CAData, 0o600)))
	return []string{"KUBERNETES_SERVICE_HOST=" + server.Hostname(), "KUBERNETES_SERVICE_PORT=" + server.Port()}
}
