package daemon

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	eventsv1 "k8s.io/api/events/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/rest"
	"k8s.io/klog/v2"

	"github.com/sluice/sluice/internal/source/kubeapi"
)

const (
	// controllerName is kube-proxy's, so that queries for its events keep working.
	controllerName = "kube-proxy"
	actionStart    = "StartKubeProxy"

	// The API's limits.
	maxNote     = 1024
	maxInstance = 128

	eventQueueLength = 64
	eventTimeout     = 5 * time.Second
)

// eventBackoff spreads the retries of a whole cluster's nodes over minutes.
var eventBackoff = wait.Backoff{Duration: 5 * time.Second, Factor: 2, Jitter: 1, Steps: 5}

// recorder posts events. It takes the place of client-go's, which links and
// initialises every API group. A nil recorder drops them.
type recorder struct {
	client   kubeapi.Client
	nodeName string
	queue    chan *eventsv1.Event
}

func newRecorder(config *rest.Config, nodeName string) (*recorder, error) {
	client, err := kubeapi.New(config)
	return &recorder{client: client, nodeName: nodeName, queue: make(chan *eventsv1.Event, eventQueueLength)}, err
}

// Eventf queues an event about a *corev1.ObjectReference. It never blocks: the
// log has the same news, so an event that finds the queue full is dropped.
func (r *recorder) Eventf(regarding, _ runtime.Object, eventType, reason, action, note string, args ...any) {
	reference, ok := regarding.(*corev1.ObjectReference)
	if r == nil || !ok {
		return
	}
	select {
	case r.queue <- r.event(reference, eventType, reason, action, fmt.Sprintf(note, args...)):
	default:
	}
}

// starting announces on the Node that the proxy has started.
func (r *recorder) starting() {
	if r != nil {
		r.Eventf(r.node(), nil, corev1.EventTypeNormal, "Starting", actionStart, "")
	}
}

// failedToStart posts a warning on the Node at once, as the process is about to exit.
func (r *recorder) failedToStart(ctx context.Context, reason string, cause error) {
	if r == nil {
		return
	}
	if err := r.post(ctx, r.event(r.node(), corev1.EventTypeWarning, reason, actionStart, cause.Error())); err != nil {
		klog.FromContext(ctx).Error(err, "Cannot post an event", "reason", reason)
	}
}

// node has the name for a UID, as in the kubelet's events: kubectl describe looks for that.
func (r *recorder) node() *corev1.ObjectReference {
	return &corev1.ObjectReference{Kind: "Node", Name: r.nodeName, UID: types.UID(r.nodeName)}
}

func (r *recorder) event(regarding *corev1.ObjectReference, eventType, reason, action, note string) *eventsv1.Event {
	now := time.Now()
	namespace := cmp.Or(regarding.Namespace, metav1.NamespaceDefault)
	stem := strings.TrimRight(truncate(regarding.Name, 200), ".-")
	return &eventsv1.Event{
		ObjectMeta:          metav1.ObjectMeta{Namespace: namespace, Name: fmt.Sprintf("%s.%x", stem, now.UnixNano())},
		EventTime:           metav1.NewMicroTime(now),
		ReportingController: controllerName,
		ReportingInstance:   truncate(controllerName+"-"+r.nodeName, maxInstance),
		Regarding:           *regarding,
		Type:                eventType,
		Reason:              reason,
		Action:              action,
		Note:                truncate(note, maxNote),
	}
}

func truncate(text string, limit int) string {
	return strings.ToValidUTF8(text[:min(len(text), limit)], "")
}

// run posts the queued events until ctx ends.
func (r *recorder) run(ctx context.Context) {
	for {
		select {
		case <-ctx.Done():
			return
		case event := <-r.queue:
			r.deliver(ctx, event)
		}
	}
}

func (r *recorder) deliver(ctx context.Context, event *eventsv1.Event) {
	var err error
	_ = wait.ExponentialBackoffWithContext(ctx, eventBackoff, func(ctx context.Context) (bool, error) {
		err = r.post(ctx, event)
		return err == nil || apierrors.IsForbidden(err) || apierrors.IsInvalid(err) || apierrors.IsNotFound(err), nil
	}) // err says more than "out of attempts".
	if err != nil && ctx.Err() == nil {
		klog.FromContext(ctx).Error(err, "Cannot post an event", "reason", event.Reason)
	}
}

func (r *recorder) post(ctx context.Context, event *eventsv1.Event) error {
	ctx, cancel := context.WithTimeout(ctx, eventTimeout)
	defer cancel()
	err := r.client.Request(http.MethodPost, "events", event.Namespace).Body(event).Do(ctx).Error()
	if apierrors.IsAlreadyExists(err) {
		return nil // An earlier attempt got through, and only its answer was lost.
	}
	return err
}
