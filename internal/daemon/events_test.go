package daemon

import (
	"fmt"
	"net"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/sluice/sluice/test/lab"
)

// The real API server judges the events: it validates them, and applies kube-proxy's RBAC role.
func TestEvents(t *testing.T) {
	api, err := lab.StartControlPlane(t.Context(), lab.ControlPlaneOptions{})
	must(t, err)
	t.Cleanup(api.Close)
	kubeconfig := "--kubeconfig=" + api.ProxyKubeconfig
	awaitEvent := func(t *testing.T, namespace, want string) {
		must(t, lab.Eventually(t.Context(), patience, func() error {
			list, err := api.Client.EventsV1().Events(namespace).List(t.Context(), metav1.ListOptions{})
			if err != nil {
				return err
			}
			var seen []string
			for _, e := range list.Items {
				line := strings.Join([]string{
					e.ReportingInstance, e.Regarding.Kind, e.Regarding.Name, e.Type, e.Reason, e.Action,
				}, " ")
				seen = append(seen, line)
				if line == want {
					return nil
				}
			}
			return fmt.Errorf("no event %q among %q", want, seen)
		}))
	}

	t.Run("start", func(t *testing.T) {
		start(t, newDaemon(t, kubeconfig))
		awaitEvent(t, "default", "kube-proxy-n1 Node n1 Normal Starting StartKubeProxy")
		await(t, healthURL+"/readyz", 200)
		await(t, healthURL+"/healthz", 503, `"nodeEligible":false`)
		await(t, metricsURL+"/metrics", 200, "rest_client_requests_total", "sluice_api_last_contact_age_seconds")
	})
	t.Run("hard fail", func(t *testing.T) {
		rival, err := net.Listen("tcp", "127.0.0.1:10256")
		must(t, err)
		defer rival.Close()
		expectFailure(t, newDaemon(t, kubeconfig, "--bind-address-hard-fail"), "address already in use")
		awaitEvent(t, "default", "kube-proxy-n1 Node n1 Warning FailedToStartProxierHealthcheck StartKubeProxy")
	})
	t.Run("a long note on a Service", func(t *testing.T) {
		connection, err := newDaemon(t, kubeconfig).Settings.RESTConfig()
		must(t, err)
		r, err := newRecorder(connection, "n1")
		must(t, err)
		go r.run(t.Context())
		service := &corev1.ObjectReference{Kind: "Service", Namespace: "kube-system", Name: "web"}
		r.Eventf(service, nil, corev1.EventTypeWarning, "FailedToStartServiceHealthcheck", "Listen", "x%s",
			strings.Repeat("é", maxNote))
		awaitEvent(t, "kube-system", "kube-proxy-n1 Service web Warning FailedToStartServiceHealthcheck Listen")
	})
}
