package e2e

import (
	"encoding/json"
	"fmt"
	"net/http"
	"slices"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/sluice/sluice/internal/ask/result"
	"github.com/sluice/sluice/pkg/report"
	"github.com/sluice/sluice/test/lab"
)

// progress asks node a as "kubectl sluice wait" does.
func (w *world) progress(service *corev1.Service) (p result.Progress) {
	w.Helper()
	response, err := w.a.Get(lab.HealthURL + "/progress?uid=" + string(service.UID))
	w.must(err)
	if err := json.Unmarshal([]byte(response.Body), &p); err != nil || response.Status != http.StatusOK {
		w.Fatalf("/progress answers %+v: %v", response, err)
	}
	return p
}

func (w *world) awaitProgress(
	service *corev1.Service, want string, test func(result.Progress) bool,
) (p result.Progress) {
	w.Helper()
	w.eventually(func() error {
		p = w.progress(service)
		if !test(p) {
			return fmt.Errorf("/progress says %+v, want %s", p, want)
		}
		return nil
	})
	return p
}

// newestSlice returns the highest version among the world's slices.
func (w *world) newestSlice() (version uint64) {
	w.Helper()
	list, err := w.slices().List(w.Context(), metav1.ListOptions{})
	w.must(err)
	for _, slice := range list.Items {
		version = max(version, report.ParseVersion(slice.ResourceVersion))
	}
	return version
}

func (w *world) awaitCommittedSlices(service *corev1.Service) result.Progress {
	w.Helper()
	version := w.newestSlice()
	return w.awaitProgress(service, fmt.Sprint("slices at ", version), func(p result.Progress) bool {
		return p.Committed.EndpointSlices >= version
	})
}

func TestACommittedVersionIsInTheKernel(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		web := w.service("web", ready(w.a1))
		w.start()
		for _, pod := range []*lab.Pod{w.b1, w.a2, w.b2} {
			w.setEndpoints(web, pod.Endpoint)
			w.awaitCommittedSlices(web)
			w.expect(w.client, clusterIP(web), servedBy(pod))
		}

		// No rule changes, and the version is reached all the same.
		w.update(web, func(s *corev1.Service) { s.Labels = map[string]string{"a": "b"} })
		labelled, err := w.services().Get(w.Context(), web.Name, metav1.GetOptions{})
		w.must(err)
		version := report.ParseVersion(labelled.ResourceVersion)
		w.awaitProgress(web, "the label's version", func(p result.Progress) bool {
			return p.Committed.Services >= version
		})
		if got := w.series("sluice_committed_resource_version resource=services"); got < float64(version) {
			w.Errorf("the metric is %v, want at least %d", got, version)
		}

		w.remove(web)
		w.awaitProgress(web, "the deletion", func(p result.Progress) bool { return p.Committed.Services > version })
	})
}

func TestOneFamilyHoldsTheCommittedVersionBack(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		web := w.service("web", ready(w.a1))
		fault := w.newFault(lab.IPv6)
		w.startWrapped(fault.dir)

		fault.on()
		w.setEndpoints(web, w.b1.Endpoint)
		w.await(w.client, clusterIP(web).only(lab.IPv4), servedBy(w.b1))
		failing := w.awaitProgress(web, "failing writes", func(p result.Progress) bool {
			return slices.Contains(p.Troubles, result.TroubleWrites)
		})
		if newest := w.newestSlice(); failing.Committed.EndpointSlices >= newest || failing.PendingSeconds == 0 {
			w.Errorf("/progress says %+v, though IPv6 lacks version %d", failing, newest)
		}

		fault.off()
		w.awaitCommittedSlices(web)
		w.expect(w.client, clusterIP(web), servedBy(w.b1))
	})
}

func TestAQuarantineIsToldAndHoldsNoOtherServiceBack(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		bad, good := w.service("bad", ready(w.b1)), w.service("good", ready(w.b1))
		poison := w.newPoison(leadingTo(w.a2))
		w.startWrapped(poison.dir)

		poison.on()
		w.setEndpoints(bad, ready(w.a2, w.b1)...)
		w.setEndpoints(good, w.a1.Endpoint)
		if p := w.awaitCommittedSlices(bad); !p.Quarantined {
			w.Errorf("/progress says %+v of a Service whose rules the kernel rejects", p)
		}
		w.expect(w.client, clusterIP(good), servedBy(w.a1))
		if p := w.progress(good); p.Quarantined {
			w.Errorf("/progress says %+v of a good Service", p)
		}
	})
}
