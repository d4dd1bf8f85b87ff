//go:build neighbours

package e2e

import (
	"context"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"

	"github.com/sluice/sluice/test/lab"
)

// createPod does a kubelet's part for a namespace, until the scenario ends.
func (w *world) createPod(node *lab.Node, ns *lab.Namespace, labels map[string]string) {
	w.Helper()
	pods := controlPlane.Client.CoreV1().Pods(w.namespace)
	pod, err := pods.Create(w.Context(), &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Name: ns.Name, Labels: labels},
		Spec: corev1.PodSpec{
			NodeName: node.Name, HostNetwork: ns == node.Namespace,
			Containers: []corev1.Container{{Name: "main", Image: "none"}},
		},
	}, metav1.CreateOptions{})
	w.must(err)
	w.Cleanup(func() { w.must(pods.Delete(context.Background(), pod.Name, *metav1.NewDeleteOptions(0))) })
	pod.Status.Phase, pod.Status.PodIP = corev1.PodRunning, ns.IPs[lab.IPv4].String()
	for _, ip := range ns.IPs.Strings() {
		pod.Status.PodIPs = append(pod.Status.PodIPs, corev1.PodIP{IP: ip})
	}
	_, err = pods.UpdateStatus(w.Context(), pod, metav1.UpdateOptions{})
	w.must(err)
}

// post creates an object of any kind, unless it exists. It waits for the API server to learn a new kind.
func (w *world) post(path, manifest string) {
	w.Helper()
	body, err := yaml.YAMLToJSON([]byte(manifest))
	w.must(err)
	w.eventually(func() error {
		err := controlPlane.Client.Discovery().RESTClient().Post().AbsPath(path).
			SetHeader("Content-Type", "application/json").Body(body).Do(w.Context()).Error()
		if apierrors.IsAlreadyExists(err) {
			return nil
		}
		return err
	})
}
