package api

import (
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"net/http"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	utilnet "k8s.io/apimachinery/pkg/util/net"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/cache"
	"k8s.io/utils/ptr"

	"github.com/sluice/sluice/internal/budget"
	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/source/kubeapi"
)

// maxRetryAfter caps the pause that a server can ask for.
const maxRetryAfter = time.Minute

// feed is both ends of a Reflector for one kind: it makes the requests, and it
// is a store that passes everything on.
type feed struct {
	kind
	client kubeapi.Client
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
}

func (f *feed) listerWatcher() cache.ListerWatcher {
	return cache.ToListWatcherWithWatchListSemantics(
		&cache.ListWatch{ListWithContextFunc: f.ListWithContext, WatchFuncWithContext: f.WatchWithContext}, f)
}

// IsWatchListSemanticsUnSupported keeps the Reflector to plain lists. Those
// come from the server's cache whatever the version of etcd, and for a
// streaming list the Reflector would hold every object until the last.
func (*feed) IsWatchListSemanticsUnSupported() bool { return true }

// ListWithContext converts a list as it arrives, and returns only its version.
func (f *feed) ListWithContext(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
	f.watchEnds = time.Time{}
	version, err := f.list(ctx, options)
	if apierrors.IsBadRequest(err) && f.fieldSelector == kubeapi.ServiceFields { // It only saves traffic.
		f.fieldSelector = ""
		version, err = f.list(ctx, options)
	}
	if err != nil {
		f.fail(ctx, err)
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
	// All Nodes would be a large read from etcd, for addresses that seldom change.
	allNodes := f.resource == "nodes" && f.optional
	if options.ResourceVersion == "0" && f.source.Restart && !allNodes {
		// "0" takes whatever the server's cache has. Later lists and watches name
		// the version that they must not be older than.
		options.ResourceVersion = ""
	}
	update := &model.Update{}
	f.replace(update)
	for {
		request := f.request(options)
		if !f.askedBefore {
			// A start must be quick, and compression takes longer than it saves.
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

// WatchWithContext starts a watch. It keeps trying while the server cannot be
// reached: on such an error the Reflector would list again, on every node.
func (f *feed) WatchWithContext(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
	cuts := f.source.watchdog.cuts.Load()
	if time.Now().Before(f.watchEnds) && cuts == f.cuts {
		// The server ended this watch early, and so every other node's too.
		budget.Sleep(ctx, rand.N(f.source.timing.rewatch))
	}
	f.cuts, f.watchEnds = cuts, time.Time{}
	options.Watch = true
	for backoff := f.source.timing.backoff; ctx.Err() == nil; budget.Sleep(ctx, backoff.Step()) {
		body, err := f.request(options).Throttle(nil).Stream(ctx)
		if err == nil {
			f.watchEnds = time.Now().Add(time.Duration(ptr.Deref(options.TimeoutSeconds, 0)) * time.Second)
			f.source.outage.clear(f.source.logger, f.resource)
			return f.events(ctx, body), nil
		}
		f.fail(ctx, err)
		if _, answered := errors.AsType[*apierrors.StatusError](err); answered {
			return nil, err
		}
	}
	return nil, ctx.Err()
}

func (f *feed) events(ctx context.Context, body io.ReadCloser) watch.Interface {
	decoder := &eventDecoder{body: body, ended: func(err error) {
		// A server that hangs up may only be restarting: the next request will tell.
		if utilnet.IsHTTP2ConnectionLost(err) || utilnet.IsTimeout(err) || errors.Is(err, errGarbled) {
			f.fail(ctx, err)
		}
	}}
	reporter := apierrors.NewClientErrorReporter(http.StatusInternalServerError, http.MethodGet, "ClientWatchDecoding")
	return watch.NewStreamWatcherWithLogger(f.source.logger.V(2), decoder, reporter)
}

// request leaves retries to the Reflector: the REST client's have no jitter.
func (f *feed) request(options metav1.ListOptions) *rest.Request {
	options.LabelSelector, options.FieldSelector = f.labelSelector, f.fieldSelector
	return f.client.Find(kubeapi.Query{Resource: f.resource, ListOptions: options}).MaxRetries(0)
}

// fail records a failed request, and waits as long as the server asked. The
// backoff comes on top of that.
func (f *feed) fail(ctx context.Context, err error) {
	if ctx.Err() != nil || f.optional {
		return
	}
	s, cause := f.source, cause(err)
	s.metrics.errors.WithLabelValues(f.resource, cause).Inc()
	if cause != causeExpired { // That is routine, and a list follows.
		s.outage.fail(s.logger, f.resource, err, s.watchdog.lastContactOrStart())
	}
	if seconds, ok := apierrors.SuggestsClientDelay(err); ok {
		budget.Sleep(ctx, min(time.Duration(seconds)*time.Second, maxRetryAfter))
	}
}

var (
	_ cache.ReflectorStore         = (*feed)(nil)
	_ cache.ReflectorBookmarkStore = (*feed)(nil)
)

// Add passes on a new object.
func (f *feed) Add(o any) error { return f.emit(f.set, o) }

// Update passes on a changed object.
func (f *feed) Update(o any) error { return f.emit(f.set, o) }

// Delete passes on a deletion, whatever the object in the event looks like.
func (f *feed) Delete(o any) error { return f.emit(f.remove, o) }

// Replace passes on the list that ListWithContext has just converted.
func (f *feed) Replace(_ []any, version string) error {
	update := f.listed
	f.listed = nil
	f.setVersion(update, version)
	f.sink(update)
	return nil
}

// Bookmark passes on that nothing has changed up to a version.
func (f *feed) Bookmark(version string) error {
	update := &model.Update{}
	f.setVersion(update, version)
	f.sink(update)
	return nil
}

// Resync has nothing to do, as nothing is stored.
func (*feed) Resync() error { return nil }

func (f *feed) emit(record func(*model.Update, object), o any) error {
	update := &model.Update{}
	changed := o.(object) // The Reflector has checked the type.
	record(update, changed)
	f.setVersion(update, changed.GetResourceVersion())
	f.sink(update)
	return nil
}
