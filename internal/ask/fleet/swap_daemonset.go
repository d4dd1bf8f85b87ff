package fleet

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"

	"github.com/sluice/sluice/internal/source/kubeapi"
)

// swapKey is the annotation that holds a DaemonSet's record, and the stamp of a pod
// that has passed its checks. As a label it marks a swap's visitors.
const swapKey = "sluice/swap"

var errChanged = errors.New("something else has changed the DaemonSet")

// record is what a swap remembers. It is written together with the DaemonSet's
// template and strategy, so the three always agree.
type record struct {
	// Before and Strategy are what an undo restores.
	Before   corev1.PodTemplateSpec         `json:"before"`
	Strategy appsv1.DaemonSetUpdateStrategy `json:"strategy"`
	// Parked is kube-proxy's template, while one of Sluice's is in its place for a batch.
	Parked *corev1.PodTemplateSpec `json:"parked,omitempty"`
	// Finished says that the template is Sluice's for good.
	Finished bool `json:"finished,omitempty"`
}

// daemonSet is kube-proxy's, as a swap has last read or written it.
type daemonSet struct {
	apps   kubeapi.Client
	object appsv1.DaemonSet
	record record
	// upstream is the template with kube-proxy. Unlike record.Before it has the
	// operator's edits since the swap began, such as Sluice's variables.
	upstream corev1.PodTemplateSpec
}

func readDaemonSet(ctx context.Context, api kubeapi.Client, namespace, name string) (*daemonSet, error) {
	d := &daemonSet{apps: api}
	d.object.Namespace, d.object.Name = namespace, name
	object, err := d.get(ctx)
	if apierrors.IsNotFound(err) {
		return nil, fmt.Errorf("there is no DaemonSet %s: name kube-proxy's with --daemonset and --proxy-namespace. "+
			"A cluster without one takes the Helm chart", d.name())
	} else if err != nil {
		return nil, err
	}
	d.object = object
	if !d.recorded() {
		d.forget()
		return d, nil
	}
	err = json.Unmarshal([]byte(object.Annotations[swapKey]), &d.record)
	if err != nil || len(d.record.Before.Spec.Containers) == 0 ||
		d.record.Parked != nil && len(d.record.Parked.Spec.Containers) == 0 {
		return nil, fmt.Errorf("the annotation %s of DaemonSet %s is no record of a swap: remove it", swapKey, d.name())
	}
	d.upstream = *cmp.Or(d.record.Parked, &object.Spec.Template)
	switch now, before := imageOf(d.upstream), imageOf(d.record.Before); {
	case d.record.Finished:
		d.upstream = d.record.Before
	case repository(now) != repository(before): // Somebody has set Sluice's image by hand.
		d.upstream = withImage(d.upstream, before)
	case now != before: // An undo must not take back an upgrade of kube-proxy.
		d.record.Before = d.upstream
	}
	return d, nil
}

// forget takes the DaemonSet as it is for kube-proxy's.
func (d *daemonSet) forget() {
	d.upstream = d.object.Spec.Template
	d.record = record{Before: d.upstream, Strategy: d.object.Spec.UpdateStrategy}
}

func (d *daemonSet) name() string { return d.object.Namespace + "/" + d.object.Name }

func (d *daemonSet) recorded() bool { return d.object.Annotations[swapKey] != "" }

// open reports whether the DaemonSet is in mid-swap.
func (d *daemonSet) open() bool {
	var stored record
	return json.Unmarshal([]byte(d.object.Annotations[swapKey]), &stored) == nil && !stored.Finished
}

func imageOf(template corev1.PodTemplateSpec) string { return proxyContainer(&template.Spec).Image }

func repository(image string) string {
	name, _, _ := strings.Cut(image, "@")
	return strings.TrimSuffix(name, ":"+imageTag(image))
}

func namedKubeProxy(image string) bool { return strings.Contains(repository(image), "kube-proxy") }

func withImage(template corev1.PodTemplateSpec, image string) corev1.PodTemplateSpec {
	template = *template.DeepCopy()
	proxyContainer(&template.Spec).Image = image
	return template
}

// request asks for JSON, since the client that the daemon shares does not know the group apps.
func (d *daemonSet) request(verb, resource string) *rest.Request {
	return d.apps.Verb(verb).AbsPath("/apis/apps/v1").Namespace(d.object.Namespace).Resource(resource).
		SetHeader("Accept", runtime.ContentTypeJSON)
}

func fetch[T any](ctx context.Context, request *rest.Request, what string) (value T, _ error) {
	answer := request.Do(ctx)
	body, _ := answer.Raw() // Error has the server's own words.
	if err := cmp.Or(answer.Error(), json.Unmarshal(body, &value)); err != nil {
		return value, fmt.Errorf("%w %s: %w", ErrCluster, what, err)
	}
	return value, nil
}

func (d *daemonSet) get(ctx context.Context) (appsv1.DaemonSet, error) {
	return fetch[appsv1.DaemonSet](ctx, d.request(http.MethodGet, "daemonsets").Name(d.object.Name),
		"for the DaemonSet")
}

// status returns the controller's, or errChanged if the DaemonSet is no longer as it was left.
func (d *daemonSet) status(ctx context.Context) (appsv1.DaemonSetStatus, error) {
	now, err := d.get(ctx)
	if err == nil && (now.UID != d.object.UID || now.Generation != d.object.Generation) {
		err = fmt.Errorf("%w, whose image is now %s: an add-on manager, a GitOps controller or another swap. "+
			"Stop that, and run this again", errChanged, imageOf(now.Spec.Template))
	}
	return now.Status, err
}

// operation is a step of a JSON patch.
type operation struct {
	Op    string `json:"op"`
	Path  string `json:"path"`
	Value any    `json:"value,omitempty"`
}

// write changes the DaemonSet, unless somebody else has. It is not interrupted, since
// then its outcome would be unknown. A nil record is removed.
func (d *daemonSet) write(
	ctx context.Context, template corev1.PodTemplateSpec, strategy appsv1.DaemonSetUpdateStrategy, r *record,
) error {
	ctx = context.WithoutCancel(ctx)
	annotation := "/metadata/annotations/" + strings.ReplaceAll(swapKey, "/", "~1")
	patch := []operation{
		{"test", "/metadata/generation", d.object.Generation},
		{"replace", "/spec/template", template}, {"replace", "/spec/updateStrategy", strategy},
	}
	if r != nil {
		text, _ := json.Marshal(r) // It has only API types.
		patch = append(patch, operation{"add", annotation, string(text)})
	} else if d.recorded() {
		patch = append(patch, operation{Op: "remove", Path: annotation})
	}
	body, _ := json.Marshal(patch) // The same.
	request := d.request(http.MethodPatch, "daemonsets").Name(d.object.Name).
		SetHeader("Content-Type", string(types.JSONPatchType)).Body(body)
	written, err := fetch[appsv1.DaemonSet](ctx, request, "to change the DaemonSet")
	if err != nil {
		_, changed := d.status(ctx)
		return cmp.Or(changed, err)
	}
	d.object = written
	return nil
}

var onDelete = appsv1.DaemonSetUpdateStrategy{Type: appsv1.OnDeleteDaemonSetStrategyType}

// lend puts a template in the place of kube-proxy's, for the pods that are deleted next.
func (d *daemonSet) lend(ctx context.Context, template corev1.PodTemplateSpec) error {
	return d.write(ctx, template, onDelete,
		&record{Before: d.record.Before, Strategy: d.record.Strategy, Parked: &d.upstream})
}

// park leaves every pod as it is, and gives new ones kube-proxy.
func (d *daemonSet) park(ctx context.Context) error {
	return d.write(ctx, d.upstream, onDelete, &record{Before: d.record.Before, Strategy: d.record.Strategy})
}

// finish gives the DaemonSet to Sluice.
func (d *daemonSet) finish(ctx context.Context, template corev1.PodTemplateSpec) error {
	return d.write(ctx, template, d.record.Strategy,
		&record{Before: d.record.Before, Strategy: d.record.Strategy, Finished: true})
}

// restore gives it back to kube-proxy.
func (d *daemonSet) restore(ctx context.Context) error {
	return d.write(ctx, d.upstream, d.record.Strategy, nil)
}

// recall finds kube-proxy's template in the DaemonSet's history, for a Sluice that came by a change of the image.
func (d *daemonSet) recall(ctx context.Context, sluiceImages []string) error {
	request := d.request(http.MethodGet, "controllerrevisions").
		Param("labelSelector", metav1.FormatLabelSelector(d.object.Spec.Selector))
	history, err := fetch[appsv1.ControllerRevisionList](ctx, request, "for the DaemonSet's history")
	if err != nil {
		return err
	}
	slices.SortFunc(history.Items, func(a, b appsv1.ControllerRevision) int {
		return cmp.Compare(b.Revision, a.Revision)
	})
	for _, revision := range history.Items {
		var then appsv1.DaemonSet
		if !metav1.IsControlledBy(&revision, &d.object) || json.Unmarshal(revision.Data.Raw, &then) != nil ||
			len(then.Spec.Template.Spec.Containers) == 0 {
			continue
		}
		image := imageOf(then.Spec.Template)
		if namedKubeProxy(image) && !slices.Contains(sluiceImages, image) {
			d.record.Before = then.Spec.Template
			return nil
		}
	}
	return fmt.Errorf("DaemonSet %s has no record of a swap, and no image named kube-proxy in its history. "+
		"Remove SLUICE_DATAPLANE and let that roll out, then set kube-proxy's image", d.name())
}
