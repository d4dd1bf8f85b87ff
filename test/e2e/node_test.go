package e2e

import (
	"fmt"
	"net/http"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/sluice/sluice/test/lab"
)

func TestTheNodesAddressesAreFollowed(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		old := nodePort(w.a, w.service("web", ready(w.b1), asNodePort))
		w.start("--nodeport-addresses=primary")
		w.expect(w.client, old, masqueradedTo(w.b1))

		w.updateNode(func(n *corev1.Node) {
			for i, address := range w.a.Gateway.Strings() {
				n.Status.Addresses[i].Address = address
			}
		})
		w.await(w.client, at(w.a.Gateway, old.port), masqueradedTo(w.b1))
		w.await(w.client, old, closedPort)
	})
}

// A Node's pod CIDRs change only when it is registered anew.
func TestTheNodesPodCIDRsAreFollowed(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		web := w.service("web", ready(w.b1))
		w.start("--detect-local-mode=NodeCIDR")
		w.expect(w.client, clusterIP(web), servedBy(w.b1))

		nodes, node := controlPlane.Client.CoreV1().Nodes(), w.a.Object()
		node.Spec = corev1.NodeSpec{PodCIDRs: []string{"10.244.9.0/24", "fd00:10:244:9::/64"}}
		w.must(nodes.Delete(w.Context(), node.Name, metav1.DeleteOptions{}))
		_, err := nodes.Create(w.Context(), node, metav1.CreateOptions{})
		w.must(err)
		w.await(w.client, clusterIP(web), masqueradedTo(w.b1))
	})
}

func TestANameThatMatchesNoNodeIsReported(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		web := w.service("web", ready(w.a1, w.b1))
		w.start("--hostname-override=misspelt")

		w.awaitLog(`(?m)^E.*misspelt`)
		w.must(w.a.ExpectStatus(lab.HealthURL+"/healthz", http.StatusServiceUnavailable))
		w.expect(w.client, clusterIP(web), servedBy(w.a1, w.b1))
		w.expect(w.a1.Namespace, clusterIP(web), masqueradedTo(w.a1).and(servedBy(w.b1))) // The hairpin.
	})
}

func TestTheStartIsAnEventOnTheNode(t *testing.T) {
	scenario(t, func(w *world) {
		w.start()
		w.eventually(func() error {
			events, err := controlPlane.Client.EventsV1().Events("").List(w.Context(),
				metav1.ListOptions{FieldSelector: "regarding.kind=Node,regarding.name=" + w.a.Name})
			w.must(err)
			var got []string
			for _, e := range events.Items {
				got = append(got, fmt.Sprint(e.ReportingController, " ", e.Type, " ", e.Reason, " ", e.Action))
			}
			if want := "kube-proxy Normal Starting StartKubeProxy"; len(got) != 1 || got[0] != want {
				return fmt.Errorf("the events are %q, want only %q", got, want)
			}
			return nil
		})
	})
}
