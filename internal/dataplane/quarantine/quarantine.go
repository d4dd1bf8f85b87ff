// Package quarantine keeps track of the Services whose rules the kernel rejects,
// for any data plane. Such a Service keeps its last good rules, less what it
// gives up, so that all others can converge.
package quarantine

import (
	"context"
	"maps"
	"math"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"

	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/pkg/ipfamily"
	"github.com/sluice/sluice/pkg/report"
)

// The least and the most time between two trials of a Service.
const (
	FirstRetry = 2 * time.Second
	LastRetry  = 2 * time.Minute
)

// Record is one Service's quarantine.
type Record struct {
	UID     types.UID
	RetryAt time.Time
	// Edited says that the Service has changed since its last trial.
	Edited bool

	since, triedAt time.Time
	backoff        wait.Backoff
	cause          string
}

// New starts a quarantine.
func New(uid types.UID) *Record {
	backoff := wait.Backoff{Duration: FirstRetry, Factor: 2, Jitter: 0.25, Cap: LastRetry, Steps: math.MaxInt}
	return &Record{UID: uid, since: time.Now(), backoff: backoff}
}

// Postpone follows a trial that failed.
func (r *Record) Postpone(cause error) {
	r.triedAt, r.cause, r.Edited = time.Now(), cause.Error(), false
	r.RetryAt = r.triedAt.Add(r.backoff.Step())
}

// RetrySoon is for a Service that has changed, and may be fine now.
func (r *Record) RetrySoon() { r.RetryAt, r.Edited = r.triedAt.Add(FirstRetry), true }

// Records has one IP family's quarantines.
type Records map[model.Name]*Record

// Release ends a Service's quarantine, if it is in one.
func (rs Records) Release(ctx context.Context, name model.Name) {
	if rs[name] != nil {
		delete(rs, name)
		klog.FromContext(ctx).Info("A Service is out of quarantine", "service", name.String())
	}
}

// List describes the quarantines, sorted by Service.
func (rs Records) List(family ipfamily.Family) (list []report.Quarantine) {
	for _, name := range slices.SortedFunc(maps.Keys(rs), model.CompareNames) {
		r := rs[name]
		list = append(list, report.Quarantine{Service: name.String(), UID: string(r.UID), Family: string(family), Since: r.since, Error: r.cause})
	}
	return list
}
