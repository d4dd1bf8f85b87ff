package api

import (
	"context"
	"io"
	"math/rand/v2"
	"sync/atomic"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/cache"
	"k8s.io/klog/v2"
	"k8s.io/utils/ptr"

	"github.com/sluice/sluice/internal/model"
)

// maxRetryAfter caps the pause that a server can ask for.
const maxRetryAfter = time.Minute

// feed is both ends of a Reflector for one kind: it makes the requests, and it
// is a store that passes everything on.
type feed struct {
	kind
	client rest.Interface
	sink   func(*model.Update)
	source *Source

	// askedBefore is set by the first request for a list.
	askedBefore bool
	// listed holds a list's items between the request and Replace.
	listed *model.Update
	// watchEnds is when the server is due to end the current watch. It is zero
	// after a list or a failure.
	watchEnds time.Time
	// cuts is the watchdog's count when that watch began.
	cuts uint64
	// failure is the last request's error, or nil if it succeeded.
	failure atomic.Pointer[string]
}

// IsWatchListSemanticsUnSupported keeps the Reflector to plain lists. Those
// come from the server's cache whatever the version of etcd, and for a
// streaming list the Reflector would hold every object until the last.
func (*feed) IsWatchListSemanticsUnSupported() bool { return true }

// ListWithContext converts a list as it arrives, and returns only its version.
func (f *feed) ListWithContext(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
	f.watchEnds = time.Time{}
	version, err := f.list(ctx, options)
	if apierrors.IsBadRequest(err) && f.fieldSelectorOptional && f.fieldSelector != "" {
		f.fieldSelector = ""
		version, err = f.list(ctx, options)
	}
	if f.settle(ctx, err); err != nil {
		return nil, err
	}
	f.source.metrics.lists.WithLabelValues(f.resource).Inc()
	return &metav1.List{ListMeta: metav1.ListMeta{ResourceVersion: version}}, nil
}

func (f *feed) list(ctx context.Context, options metav1.ListOptions) (version string, err error) {
	if options.ResourceVersion != "" {
		// A limit could send the request past the cache, to etcd.
		options.Limit = 0
	}
	update := &model.Update{}
	f.replace(update)
	for {
		request := f.request(options)
		if !f.askedBefore {
			// A start is in a hurry, and compression takes longer than it saves.
			// Later lists follow outages, when all nodes share the network.
			request.SetHeader("Accept-Encoding", "identity")
		}
		f.askedBefore = true
		body, err := request.Stream(ctx)
		if err != nil {
			return "", err
		}
		meta, err := decodeList(body, f.newObject, func(o object) { f.set(update, o) })
		body.Close()
		if err != nil {
			return "", err
		}
		if meta.Continue == "" {
			f.listed = update
			return meta.ResourceVersion, nil
		}
		options.Continue, options.ResourceVersion = meta.Continue, ""
	}
}

// WatchWithContext starts a watch.
func (f *feed) WatchWithContext(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
	cuts := f.source.watchdog.cuts.Load()
	if time.Now().Before(f.watchEnds) && cuts == f.cuts {
		// The server ended this watch early, and so every other node's too.
		sleep(ctx, rand.N(f.source.timing.rewatch))
	}
	f.cuts = cuts
	options.Watch = true
	f.watchEnds = time.Now().Add(time.Duration(ptr.Deref(options.TimeoutSeconds, 0)) * time.Second)
	w, err := f.request(options).Watch(ctx)
	if f.settle(ctx, err); err != nil {
		f.watchEnds = time.Time{}
		if ctx.Err() != nil {
			return nil, io.EOF // The one error that the Reflector does not log.
		}
	}
	return w, err
}

// List completes cache.ListerWatcher; the Reflector calls ListWithContext.
func (f *feed) List(options metav1.ListOptions) (runtime.Object, error) {
	return f.ListWithContext(context.Background(), options)
}

// Watch completes cache.ListerWatcher; the Reflector calls WatchWithContext.
func (f *feed) Watch(options metav1.ListOptions) (watch.Interface, error) {
	return f.WatchWithContext(context.Background(), options)
}

// request leaves retries to the Reflector: the REST client's have no jitter.
func (f *feed) request(options metav1.ListOptions) *rest.Request {
	options.LabelSelector, options.FieldSelector = f.labelSelector, f.fieldSelector
	return f.client.Get().Resource(f.resource).MaxRetries(0).
		SpecificallyVersionedParams(&options, metav1.ParameterCodec, metav1.SchemeGroupVersion)
}

// settle records how a request ended, and waits as long as the server asked.
// The Reflector adds its backoff to that.
func (f *feed) settle(ctx context.Context, err error) {
	if ctx.Err() != nil {
		return
	}
	logger := klog.FromContext(ctx)
	if err == nil {
		if f.failure.Swap(nil) != nil {
			logger.Info("The API server answers again", "resource", f.resource)
		}
		return
	}
	f.source.metrics.errors.WithLabelValues(f.resource, cause(err)).Inc()
	if f.failure.Swap(ptr.To(err.Error())) == nil {
		logger.Error(err, "An API request failed; the rules stay as they are while it is retried", "resource", f.resource)
	}
	if seconds, ok := apierrors.SuggestsClientDelay(err); ok {
		sleep(ctx, min(time.Duration(seconds)*time.Second, maxRetryAfter))
	}
}

func sleep(ctx context.Context, d time.Duration) {
	select {
	case <-ctx.Done():
	case <-time.After(d):
	}
}

var _ cache.ReflectorStore = (*feed)(nil)

// Add passes on a new object.
func (f *feed) Add(o any) error { return f.emit(f.set, o) }

// Update passes on a changed object.
func (f *feed) Update(o any) error { return f.emit(f.set, o) }

// Delete passes on a deletion, whatever the object in the event looks like.
func (f *feed) Delete(o any) error { return f.emit(f.remove, o) }

// Replace passes on the list that ListWithContext has just converted.
func (f *feed) Replace([]any, string) error {
	update := f.listed
	f.listed = nil
	f.sink(update)
	return nil
}

// Resync has nothing to do, as nothing is stored.
func (*feed) Resync() error { return nil }

func (f *feed) emit(record func(*model.Update, object), o any) error {
	update := &model.Update{}
	record(update, o.(object)) // The Reflector has checked the type.
	f.sink(update)
	return nil
}
