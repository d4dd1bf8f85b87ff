package fleet

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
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
func (c *Client) Visit(ctx context.Context, nodeName, image string, work func(Pod) error) error {
	n, err := c.findOne(ctx, nodeName)
	if err != nil {
		return err
	}
	return c.visit(ctx, n, image, work)
}

func (c *Client) visit(ctx context.Context, n *node, image string, work func(Pod) error) error {
	wanted := visitor(n.name, image)
	if len(n.pods) > 0 {
		resemble(wanted, n.pods[0].Namespace, n.pods[0].spec)
	}
	pod, err := c.arrive(ctx, wanted)
	if err != nil {
		return err
	}
	err = c.awaitRunning(ctx, pod)
	if err == nil {
		err = work(pod)
	}
	// An answer's exit status must not hide a privileged pod that stays.
	return cmp.Or(c.deletePod(ctx, pod), err)
}

// arrive creates a visitor. It is not interrupted, since then nobody would know of the pod.
func (c *Client) arrive(ctx context.Context, wanted *corev1.Pod) (Pod, error) {
	pod := &corev1.Pod{}
	err := c.api.Request(http.MethodPost, "pods", wanted.Namespace).Body(wanted).Do(context.WithoutCancel(ctx)).
		Into(pod)
	if err != nil {
		return Pod{}, fmt.Errorf("%w for a pod on node %s: %w", ErrCluster, wanted.Spec.NodeName, err)
	}
	return c.newPod(pod), nil
}

// deletePod works even after an interrupt.
func (c *Client) deletePod(ctx context.Context, pod Pod) error {
	err := c.pod(http.MethodDelete, pod.Namespace, pod.Name).Do(context.WithoutCancel(ctx)).Error()
	if err != nil && !apierrors.IsNotFound(err) {
		return fmt.Errorf("%w to delete pod %s: %w", ErrCluster, pod, err)
	}
	return nil
}

func (c *Client) awaitRunning(ctx context.Context, visiting Pod) (err error) {
	defer func() {
		if err != nil {
			err = fmt.Errorf("%w: pod %s of image %s did not start: %w", ErrCluster, visiting,
				proxyContainer(visiting.spec).Image, err)
		}
	}()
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
			return errors.New(strings.TrimSpace(visiting.fault + " " + pod.Status.Message))
		case visiting.fault == "":
			return nil
		}
	}
}

func visitor(nodeName, image string) *corev1.Pod {
	return &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{
			GenerateName: "sluice-visit-", Namespace: metav1.NamespaceSystem,
			Labels: map[string]string{"app.kubernetes.io/name": "sluice-visit"},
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

// resemble gives a visitor what it needs of a proxy's pod: a namespace that admits
// privileged pods, the way to the registry, and Sluice's own options.
func resemble(pod *corev1.Pod, namespace string, proxy *corev1.PodSpec) {
	from, to := proxyContainer(proxy), proxyContainer(&pod.Spec)
	pod.Namespace, pod.Spec.ImagePullSecrets = namespace, proxy.ImagePullSecrets
	to.ImagePullPolicy, to.EnvFrom = from.ImagePullPolicy, from.EnvFrom
	for _, variable := range from.Env {
		if strings.HasPrefix(variable.Name, "SLUICE_") {
			to.Env = append(to.Env, variable)
		}
	}
}
