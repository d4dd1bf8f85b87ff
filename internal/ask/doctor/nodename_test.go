package doctor

import (
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/sluice/sluice/test/lab"
)

// here is an address of the test's namespace.
var here = lab.APIAddress.String()

func createNode(t *testing.T, name, address string, labels ...string) {
	t.Helper()
	node := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: name, Labels: map[string]string{}}}
	node.Status.Addresses = []corev1.NodeAddress{
		{Type: corev1.NodeHostName, Address: name}, {Type: corev1.NodeInternalIP, Address: address},
	}
	for _, label := range labels {
		node.Labels[label] = ""
	}
	create(t, controlPlane.Client.CoreV1().Nodes(), node)
}

func TestNodeName(t *testing.T) {
	as := func(name string) Outcome {
		return examineWith(t, Overrides{Kubeconfig: controlPlane.ProxyKubeconfig, NodeName: name}, "node-name")
	}
	createNode(t, "elsewhere", "192.0.2.77")
	expect(t, as("worker"), Fail, `There is no Node named "worker".`, "kubectl get nodes")
	expect(t, as("elsewhere"), Warn, "none of this machine's addresses")

	createNode(t, "worker.example.com", here)
	expect(t, as("worker"), Fail, "--hostname-override=worker.example.com")
	expect(t, as("elsewhere"), Fail, "This machine is Node worker.example.com.")
	expect(t, as(" Worker.Example.com "), Pass)
}
