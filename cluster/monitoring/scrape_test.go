package monitoring

import (
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/sluice/sluice/test/lab"
)

const patience = 2 * time.Minute

func TestMain(m *testing.M) {
	lab.Enter()
	os.Exit(m.Run())
}

// scrape runs Sluice through what it takes for every metric to have a series:
// health checks, a Service that iptables rejects, and an API outage.
func scrape(t *testing.T) lab.Metrics {
	ctx := t.Context()
	binary, err := lab.ProxyBinary(t.TempDir())
	must(t, err)
	api, err := lab.StartControlPlane(ctx, lab.ControlPlaneOptions{})
	must(t, err)
	defer api.Close()
	cluster, err := lab.NewCluster("node")
	must(t, err)
	defer cluster.Close()
	node := cluster.Nodes[0]
	_, err = api.Client.CoreV1().Nodes().Create(ctx, node.Object(), metav1.CreateOptions{})
	must(t, err)

	proxy, err := node.StartProxy(lab.ProxyOptions{
		Binary: binary, Backend: lab.NFT, Kubeconfig: api.ProxyKubeconfig, PathFirst: rejectTargetPort(t),
	})
	must(t, err)
	must(t, proxy.WaitReady(ctx, patience))
	must(t, node.ExpectStatus(lab.HealthURL+"/healthz", http.StatusOK))
	must(t, node.ExpectStatus(lab.HealthURL+"/livez", http.StatusOK))

	var metrics lab.Metrics
	await := func(name string) {
		must(t, lab.Eventually(ctx, patience, func() error {
			metrics, err = proxy.Metrics()
			if err == nil && metrics.Sum(name) == 0 {
				return fmt.Errorf("%s is 0; the log ends:\n%s", name, proxy.LogTail(20))
			}
			return err
		}))
	}
	createService(t, api, node)
	await("sluice_quarantined_service")
	api.APIServer.Kill()
	await("sluice_api_errors_total")
	return metrics
}

func createService(t *testing.T, api *lab.ControlPlane, node *lab.Node) {
	pod, err := node.AddPod("pod")
	must(t, err)
	service := lab.Service(metav1.NamespaceDefault, "rejected", corev1.ServiceTypeClusterIP, lab.TCP)
	_, err = api.Client.CoreV1().Services(service.Namespace).Create(t.Context(), service, metav1.CreateOptions{})
	must(t, err)
	slice := lab.Slice(service, lab.IPv4, pod.Endpoint(lab.IPv4))
	_, err = api.Client.DiscoveryV1().EndpointSlices(service.Namespace).
		Create(t.Context(), slice, metav1.CreateOptions{})
	must(t, err)
}

// rejectTargetPort returns a folder with an iptables-restore that refuses every
// rule that leads to lab.TargetPort.
func rejectTargetPort(t *testing.T) string {
	dir, name := t.TempDir(), lab.NFT.Tool(lab.IPv4, "-restore")
	tool, err := exec.LookPath(name)
	must(t, err)
	script := fmt.Sprintf("#!/bin/sh\nsed 's/:%d/& --no-such-option/' | '%s' \"$@\"\n", lab.TargetPort, tool)
	must(t, os.WriteFile(filepath.Join(dir, name), []byte(script), 0o700))
	return dir
}
