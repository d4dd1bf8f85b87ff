package main

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/sluice/sluice/pkg/report"
	"github.com/sluice/sluice/test/lab"
)

// echoKubectl stands in for kubectl exec, which needs a kubelet. test/kind has both.
const echoKubectl = `#!/bin/sh
case "$*" in
*stranger*) echo 'OCI runtime exec failed: exec: "sluice": executable file not found in $PATH' >&2; exit 1 ;;
esac
echo "$@"
case "$*" in
*unhealthy*) echo "command terminated with exit code 1" >&2; exit 1 ;;
*broken*) echo "error: no connection" >&2; exit 1 ;;
esac
`

func useKubectl(t *testing.T, w *world, script string) {
	dir := t.TempDir()
	w.must(lab.WriteScript(filepath.Join(dir, "kubectl"), script))
	t.Setenv("PATH", dir+":"+os.Getenv("PATH"))
}

func TestCommandsRunInTheRightPod(t *testing.T) {
	w := newWorld(t)
	useKubectl(t, w, echoKubectl)
	w.addNode("a", newProxy(report.Versions{}))
	w.addNode("b", upstream)
	w.must(w.createPod("client", "a", silent, func(p *corev1.Pod) {
		p.Labels, p.Spec.HostNetwork, p.Status.PodIPs = nil, false, []corev1.PodIP{{IP: "10.244.0.7"}, {IP: "fd00::7"}}
	}))

	const inA = " exec --namespace=@ a --container=kube-proxy -- sluice "
	for line, want := range map[string]outcome{
		"status --node @-a -o json --all":                    {0, inA + "status -o json --all\n"},
		"status --from=pod/client":                           {0, inA + "status\n"},
		"status --node=@-a --as-group=system:masters --as=x": {0, "--as=x --as-group=system:masters --kubeconfig="},
		"explain svc/web:80 --from pod/client --probe": {0,
			inA + "explain svc/web:80 --probe --namespace=@ --from=10.244.0.7\n"},
		"explain [fd00::a]:53/udp --from pod/client":    {0, "--from=fd00::7\n"},
		"explain 30080 --node @-a --from 203.0.113.9":   {0, "--from=203.0.113.9\n"},
		"top --node @-a --once":                         {0, inA + "top --once --namespace=@\n"},
		"doctor --node @-a -- --kubeconfig=/in/the/pod": {0, inA + "doctor --kubeconfig=/in/the/pod\n"},
		"doctor --help":               {0, `This runs "sluice doctor"`},
		"status --node @-a unhealthy": {1, "status unhealthy\n"},
		"status --node @-a broken": {3,
			"error: no connection\nError: cannot ask the cluster to run sluice in pod @/a"},
		"status --node @-b":          {3, "Error: node @-b runs kube-proxy"},
		"status --node @-a stranger": {3, "Error: pod @/a has no sluice: it runs kube-proxy"},
	} {
		got := w.run(line)
		if err := got.is(want.code, want.text); err != nil || strings.Contains(got.text, "OCI") {
			t.Errorf("%s: %v\n%s", line, err, got.text)
		}
	}
}

func TestTheContextsNamespaceNamesATargetAndNarrowsNothing(t *testing.T) {
	w := newWorld(t)
	useKubectl(t, w, echoKubectl)
	w.addNode("a", newProxy(report.Versions{}))
	for line, want := range map[string]string{
		"top --node @-a --once web": "sluice top --once web --default-namespace=default\n",
		"top --node @-a":            "sluice top --default-namespace=default\n",
		"explain --node @-a web":    "sluice explain web --namespace=default\n",
	} {
		if err := w.runWith(line).is(0, want); err != nil {
			t.Errorf("%s: %v", line, err)
		}
	}
}

func TestAVisitingPodIsDeletedWhenItCannotStart(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	w.addNode("a", upstream)
	done := make(chan outcome, 1)
	go func() { done <- w.run("compare --node @-a --image none") }()

	pods, visitors := api.Client.CoreV1().
		Pods(w.name), metav1.ListOptions{LabelSelector: "app.kubernetes.io/name=sluice-visit"}
	w.must(lab.Eventually(t.Context(), patience, func() error {
		list, err := pods.List(t.Context(), visitors)
		w.must(err)
		if len(done) > 0 {
			return nil
		} else if len(list.Items) == 0 {
			return errors.New("there is no pod")
		}
		pod := &list.Items[0]
		pod.Status.ContainerStatuses = []corev1.ContainerStatus{{Name: "sluice",
			State: corev1.ContainerState{Waiting: &corev1.ContainerStateWaiting{Reason: "ErrImagePull"}}}}
		_, err = pods.UpdateStatus(t.Context(), pod, metav1.UpdateOptions{})
		return err
	}))
	w.must((<-done).is(3, "of image none did not start: ErrImagePull"))
	list, err := pods.List(t.Context(), visitors)
	w.must(err)
	if len(list.Items) > 0 && list.Items[0].DeletionTimestamp == nil {
		t.Error("the pod is still there")
	}
}
