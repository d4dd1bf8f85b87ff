package fleet

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/netip"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/types"

	"github.com/sluice/sluice/internal/source/kubeapi"
)

// identifyTimeout is short because a command in the pod works even if a firewall hides the health port.
const identifyTimeout = 2 * time.Second

// node is a Node with the pods of its proxies, the one to ask first. There are
// two during a surge, or while one proxy takes over from another.
type node struct {
	name   string
	ready  bool
	pods   []Pod
	labels map[string]string
	// addresses are the internal ones.
	addresses []string
	// exempt says why this kind of node cannot run Sluice, or is empty.
	exempt string
}

// whyExempt knows the nodes that have no Linux kernel for a DaemonSet to program.
func whyExempt(n *corev1.Node) string {
	system := cmp.Or(n.Labels[corev1.LabelOSStable], n.Status.NodeInfo.OperatingSystem, "linux")
	virtual := slices.ContainsFunc(n.Spec.Taints, func(t corev1.Taint) bool {
		return t.Key == "virtual-kubelet.io/provider"
	})
	switch {
	case !strings.EqualFold(system, "linux"):
		return "it does not run Linux"
	case n.Labels["eks.amazonaws.com/compute-type"] == "fargate":
		return "it is a Fargate node"
	case virtual, n.Labels["type"] == "virtual-kubelet", n.Labels["liqo.io/type"] == "virtual-node",
		n.Annotations["kwok.x-k8s.io/node"] == "fake":
		return "it is a virtual node"
	}
	return ""
}

// Pod is the pod of a proxy.
type Pod struct {
	Namespace, Name, Container string

	spec    *corev1.PodSpec
	tag     string
	port    int
	created time.Time
	// fault says why the proxy's container is not running.
	fault          string
	ready, leaving bool
	// exited says that the container has done so at least once.
	exited bool
	// uid is the pod's, and owner its controller's.
	uid, owner types.UID
	// stamp is set by a swap.
	stamp string
}

func (p Pod) String() string { return p.Namespace + "/" + p.Name }

// rank is lowest for the pod that most likely serves the node.
func (p Pod) rank() int {
	return slices.Index([]bool{
		p.fault == "" && p.ready && !p.leaving, p.fault == "" && !p.leaving, p.fault == "", true,
	}, true)
}

// find returns the selected nodes by name, or with a name only that one.
func (c *Client) find(ctx context.Context, name string) ([]*node, error) {
	nodes := kubeapi.Query{Resource: "nodes", ListOptions: metav1.ListOptions{LabelSelector: c.options.NodeSelector}}
	pods := kubeapi.Query{Resource: "pods", Namespace: c.options.ProxyNamespace}
	if name != "" {
		nodes.FieldSelector = fields.OneTermEqualSelector(metav1.ObjectNameField, name).String()
		pods.FieldSelector = fields.OneTermEqualSelector("spec.nodeName", name).String()
	}

	var found []*node
	byName := map[string]*node{}
	_, err := list(ctx, c, nodes, func(n *corev1.Node) {
		ready := slices.ContainsFunc(n.Status.Conditions, func(c corev1.NodeCondition) bool {
			return c.Type == corev1.NodeReady && c.Status == corev1.ConditionTrue
		})
		byName[n.Name] = &node{name: n.Name, ready: ready, exempt: whyExempt(n), labels: n.Labels}
		for _, address := range n.Status.Addresses {
			if address.Type == corev1.NodeInternalIP {
				byName[n.Name].addresses = append(byName[n.Name].addresses, address.Address)
			}
		}
		found = append(found, byName[n.Name])
	})
	if err != nil {
		return nil, err
	}
	add := func(p *corev1.Pod) {
		// Anyone can give a pod a proxy's labels, but not the node's network.
		if byName[p.Spec.NodeName] != nil && p.Spec.HostNetwork {
			byName[p.Spec.NodeName].add(c.newPod(p))
		}
	}
	for _, pods.LabelSelector = range c.options.ProxySelectors {
		_, err := list(ctx, c, pods, add)
		if apierrors.IsForbidden(err) && pods.Namespace == "" {
			pods.Namespace = metav1.NamespaceSystem
			_, err = list(ctx, c, pods, add)
		}
		if err != nil {
			return nil, err
		}
	}
	slices.SortFunc(found, func(a, b *node) int { return cmp.Compare(a.name, b.name) })
	return found, nil
}

// findAll is find for a question that needs at least one node.
func (c *Client) findAll(ctx context.Context) ([]*node, error) {
	nodes, err := c.find(ctx, "")
	switch {
	case err != nil || len(nodes) > 0:
		return nodes, err
	case c.options.NodeSelector != "":
		return nil, fmt.Errorf("no node matches %q", c.options.NodeSelector)
	}
	return nil, fmt.Errorf("%w: it has no nodes", ErrCluster)
}

func (n *node) add(pod Pod) {
	if slices.ContainsFunc(n.pods, func(other Pod) bool { return other.String() == pod.String() }) {
		return
	}
	n.pods = append(n.pods, pod)
	slices.SortFunc(n.pods, func(a, b Pod) int { return cmp.Or(a.rank()-b.rank(), a.created.Compare(b.created)) })
}

func proxyContainer(spec *corev1.PodSpec) *corev1.Container {
	named := slices.IndexFunc(spec.Containers, func(c corev1.Container) bool {
		return c.Name == "sluice" || c.Name == "kube-proxy"
	})
	return &spec.Containers[max(named, 0)] // The API server wants at least one.
}

func (c *Client) newPod(p *corev1.Pod) Pod {
	container := proxyContainer(&p.Spec)
	pod := Pod{
		Namespace: p.Namespace, Name: p.Name, Container: container.Name, tag: imageTag(container.Image),
		port: cmp.Or(probedPort(container), c.options.HealthPort), created: p.CreationTimestamp.Time,
		fault: string(p.Status.Phase), leaving: p.DeletionTimestamp != nil, spec: &p.Spec,
		uid: p.UID, stamp: p.Annotations[swapKey],
	}
	if owner := metav1.GetControllerOfNoCopy(p); owner != nil {
		pod.owner = owner.UID
	}
	for _, status := range p.Status.ContainerStatuses {
		pod.exited = pod.exited ||
			status.Name == container.Name && (status.RestartCount > 0 || status.State.Terminated != nil)
		switch state := status.State; {
		case status.Name != container.Name:
		case state.Running != nil:
			pod.fault, pod.ready = "", status.Ready
		case state.Waiting != nil:
			pod.fault = cmp.Or(state.Waiting.Reason, "waiting")
		case state.Terminated != nil:
			pod.fault = cmp.Or(state.Terminated.Reason, "terminated")
		}
	}
	return pod
}

// probedPort returns the health port as the kubelet's probes know it, or 0.
// /healthz tells nothing, since the metrics port has one too.
func probedPort(c *corev1.Container) int {
	for _, probe := range []*corev1.Probe{c.ReadinessProbe, c.LivenessProbe} {
		if probe != nil && probe.HTTPGet != nil && (probe.HTTPGet.Path == "/readyz" || probe.HTTPGet.Path == "/livez") {
			return probe.HTTPGet.Port.IntValue()
		}
	}
	return 0
}

func imageTag(image string) string {
	name, _, _ := strings.Cut(image, "@")
	_, tag, _ := strings.Cut(name[strings.LastIndex(name, "/")+1:], ":")
	return tag
}

// findOne returns the named node.
func (c *Client) findOne(ctx context.Context, name string) (*node, error) {
	nodes, err := c.find(ctx, name)
	if err != nil {
		return nil, err
	}
	if len(nodes) == 0 {
		return nil, fmt.Errorf("there is no node %q", name)
	}
	return nodes[0], nil
}

// ErrUpstream says that a node has no sluice to run.
var ErrUpstream = errors.New("runs kube-proxy")

// SluiceOn returns the running pod of a node's Sluice.
func (c *Client) SluiceOn(ctx context.Context, name string) (Pod, error) {
	n, err := c.findOne(ctx, name)
	if err != nil {
		return Pod{}, err
	}
	return c.sluiceOn(ctx, n)
}

func (c *Client) sluiceOn(ctx context.Context, n *node) (Pod, error) {
	if fault := n.fault(); fault != "" {
		return Pod{}, fmt.Errorf("%w about node %s: %s", ErrCluster, n.name, fault)
	}
	brief, cancel := context.WithTimeout(ctx, identifyTimeout)
	defer cancel()
	if c.runsUpstream(brief, n.pods[0]) {
		return Pod{}, fmt.Errorf("node %s %w; compare and doctor work there, with --image", n.name, ErrUpstream)
	}
	return n.pods[0], nil
}

// fault says why the node has no proxy to ask, or is empty.
func (n *node) fault() string {
	switch {
	case n.exempt != "":
		return n.exempt
	case len(n.pods) == 0:
		return "it has no proxy pod"
	case n.pods[0].fault != "":
		return fmt.Sprintf("pod %s is not running (%s)", n.pods[0], n.pods[0].fault)
	}
	return ""
}

// Locate returns the node and the addresses of any pod, the primary one first.
func (c *Client) Locate(
	ctx context.Context, namespace, name string,
) (nodeName string, addresses []netip.Addr, err error) {
	var pod corev1.Pod
	switch err := c.pod(http.MethodGet, namespace, name).Do(ctx).Into(&pod); {
	case apierrors.IsNotFound(err):
		return "", nil, fmt.Errorf("there is no pod %q in namespace %s", name, namespace)
	case err != nil:
		return "", nil, fmt.Errorf("%w for the pod: %w", ErrCluster, err)
	case pod.Spec.NodeName == "":
		return "", nil, fmt.Errorf("pod %s/%s is on no node yet", namespace, name)
	}
	for _, ip := range pod.Status.PodIPs {
		if address, err := netip.ParseAddr(ip.IP); err == nil {
			addresses = append(addresses, address)
		}
	}
	return pod.Spec.NodeName, addresses, nil
}
