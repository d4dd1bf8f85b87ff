package fleet

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/sluice/sluice/internal/budget"
)

const (
	// visitStart bounds the wait for a visiting pod, whose image may need pulling.
	visitStart = 3 * time.Minute
	// visitLife ends a visiting pod that nobody was left to delete.
	visitLife = 30 * time.Minute
)

// hopeless are the reasons for a waiting container that time does not cure.
var hopeless = []string{
	"ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull", "CreateContainerError",
}

// Visit runs work while an idle pod of Sluice's image is on a node, for a node
// whose own proxy has no sluice binary. The pod has the rights that
// "kubectl debug node --profile=sysadmin" gives, and is deleted afterwards.
func (c *Client) Visit(ctx context.Context, nodeName, image string, work func(Pod) error) (err error) {
	n, err := c.findOne(ctx, nodeName)
	if err != nil {
		return err
	}
	namespace := metav1.NamespaceSystem
	if len(n.pods) > 0 {
		namespace = n.pods[0].Namespace // It admits privileged pods.
	}
	pod := &corev1.Pod{}
	err = c.api.Request(http.MethodPost, "pods", namespace).Body(visitor(nodeName, image)).Do(ctx).Into(pod)
	if err != nil {
		return fmt.Errorf("%w for a pod on node %s: %w", ErrCluster, nodeName, err)
	}
	visiting := c.newPod(pod)
	defer func() {
		failure := c.pod(http.MethodDelete, namespace, visiting.Name).Do(context.WithoutCancel(ctx)).Error()
		if failure != nil {
			// An answer's exit status must not hide a privileged pod that stays.
			err = fmt.Errorf("%w to delete pod %s: %w", ErrCluster, visiting, failure)
		}
	}()
	if err := c.awaitRunning(ctx, visiting); err != nil {
		return fmt.Errorf("%w: pod %s of image %s did not start: %w", ErrCluster, visiting, image, err)
	}
	return work(visiting)
}

func (c *Client) awaitRunning(ctx context.Context, visiting Pod) error {
	ctx, cancel := context.WithTimeout(ctx, visitStart)
	defer cancel()
	for pace := retryPace; ; budget.Sleep(ctx, pace.Step()) {
		pod := &corev1.Pod{}
		if err := c.pod(http.MethodGet, visiting.Namespace, visiting.Name).Do(ctx).Into(pod); err != nil {
			return fmt.Errorf("%s: %w", visiting.fault, err)
		}
		visiting = c.newPod(pod)
		switch {
		case pod.Status.Phase == corev1.PodFailed, pod.Status.Phase == corev1.PodSucceeded,
			slices.Contains(hopeless, visiting.fault):
			return errors.New(visiting.fault)
		case visiting.fault == "":
			return nil
		}
	}
}

func visitor(nodeName, image string) *corev1.Pod {
	return &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{
			GenerateName: "sluice-visit-", Labels: map[string]string{"app.kubernetes.io/name": "sluice-visit"},
		},
		Spec: corev1.PodSpec{
			NodeName: nodeName, HostNetwork: true, HostPID: true, RestartPolicy: corev1.RestartPolicyNever,
			Tolerations:                   []corev1.Toleration{{Operator: corev1.TolerationOpExists}},
			ActiveDeadlineSeconds:         ptr.To(int64(visitLife.Seconds())),
			TerminationGracePeriodSeconds: ptr.To[int64](1),
			AutomountServiceAccountToken:  ptr.To(false),
			Containers: []corev1.Container{{
				// The shell waits for a line that never comes.
				Name: "sluice", Image: image, Command: []string{"sh", "-c", "read -r line"}, Stdin: true,
				Env:             []corev1.EnvVar{{Name: "XTABLES_LOCKFILE", Value: "/host/run/xtables.lock"}},
				SecurityContext: &corev1.SecurityContext{Privileged: ptr.To(true)},
				VolumeMounts:    []corev1.VolumeMount{{Name: "host", MountPath: "/host"}},
			}},
			Volumes: []corev1.Volume{{
				Name: "host", VolumeSource: corev1.VolumeSource{HostPath: &corev1.HostPathVolumeSource{Path: "/"}},
			}},
		},
	}
}
