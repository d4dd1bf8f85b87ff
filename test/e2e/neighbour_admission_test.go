//go:build neighbours

package e2e

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/sluice/sluice/test/lab"
)

// hardened is the default of some distributions. It exempts no namespace.
const hardened = `
apiVersion: apiserver.config.k8s.io/v1
kind: AdmissionConfiguration
plugins:
  - name: PodSecurity
    configuration:
      apiVersion: pod-security.admission.config.k8s.io/v1
      kind: PodSecurityConfiguration
      defaults: {enforce: restricted}
`

func TestNeighbourPodSecurity(t *testing.T) {
	t.Parallel()
	w := &world{T: t}
	config := filepath.Join(t.TempDir(), "admission.yaml")
	w.save(config, hardened)
	cluster, err := lab.StartControlPlane(t.Context(), lab.ControlPlaneOptions{
		APIServerFlags: []string{"--allow-privileged", "--admission-control-config-file=" + config},
	})
	w.must(err)
	defer cluster.Close()
	run := func(command string) {
		t.Helper()
		words := strings.Fields(command)
		binary, err := lab.FindBinary(words[0])
		w.must(err)
		cmd := exec.Command(binary, words[1:]...)
		cmd.Env = append(os.Environ(), "KUBECONFIG="+cluster.AdminKubeconfig, "HOME="+t.TempDir(), "NO_PROXY=*")
		if out, err := cmd.CombinedOutput(); err != nil {
			t.Fatalf("%s: %v\n%s", command, err, out)
		}
	}

	for namespace, values := range map[string]string{"kube-system": "", "net": "--set=sysctls.enabled=false"} {
		// The DaemonSet itself is admitted, so helm reports success whatever the level.
		run("helm install sluice-" + namespace + " ../../cluster/chart --create-namespace -n " + namespace +
			" --set=apiServer.host=api " + values)
		ds, err := cluster.Client.AppsV1().DaemonSets(namespace).
			Get(t.Context(), "sluice-"+namespace, metav1.GetOptions{})
		w.must(err)
		// expect does the DaemonSet controller's part. Admission learns of a label a little later.
		expect := func(answer string) {
			t.Helper()
			pod := &corev1.Pod{ObjectMeta: ds.Spec.Template.ObjectMeta, Spec: ds.Spec.Template.Spec}
			pod.Name = "sluice"
			w.eventually(func() error {
				_, err := cluster.Client.CoreV1().Pods(namespace).
					Create(t.Context(), pod, metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}})
				return wantError(err, answer)
			})
		}
		label := "kubectl label --overwrite namespace " + namespace + " pod-security.kubernetes.io/enforce="
		expect(`violates PodSecurity "restricted`)
		run(label + "baseline")
		expect(`violates PodSecurity "baseline`)
		run(label + "privileged")
		expect("")
	}
}

// wantError returns nil if err has that text, or is nil for no text.
func wantError(err error, text string) error {
	if text == "" {
		return err
	}
	if err == nil || !strings.Contains(err.Error(), text) {
		return fmt.Errorf("got %q, want an error with %q", fmt.Sprint(err), text)
	}
	return nil
}
