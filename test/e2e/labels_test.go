package e2e

import (
	"slices"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/sluice/sluice/internal/ask/compare"
	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/test/lab"
)

func TestEachLabelHidesOneKindOfObject(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		web := w.bareService("web", func(s *corev1.Service) {
			s.Labels = map[string]string{corev1.IsHeadlessService: ""}
		})
		for _, family := range lab.Families {
			used, hidden := sliceOf(web, family, w.a1.Endpoint), sliceOf(web, family, w.b1.Endpoint)
			used.Labels[model.LabelProxyName] = "other"
			hidden.Name, hidden.Labels[corev1.IsHeadlessService] = hidden.Name+"-hidden", ""
			w.putSlice(used)
			w.putSlice(hidden)
		}
		w.start()
		w.expect(w.client, clusterIP(web), servedBy(w.a1))
	})
}

func TestCompareNamesTheServicesThatALabelHidesFromKubeProxy(t *testing.T) {
	t.Parallel()
	variant(t, "upstream", upstreamBinary, lab.Legacy, func(w *world) {
		w.service("plain", ready(w.a1))
		w.service("by-service", ready(w.a1), func(s *corev1.Service) {
			s.Labels = map[string]string{corev1.IsHeadlessService: ""}
		})
		slice := sliceOf(w.bareService("by-slice"), lab.IPv4, w.a1.Endpoint)
		slice.Labels[model.LabelProxyName] = "other"
		w.putSlice(slice)
		w.start()
		w.settle()

		got := decode[compare.Report](w, w.runSluice(1, "compare", "-o", "json", "--settle=0"))
		want := []string{w.namespace + "/by-service", w.namespace + "/by-slice"}
		i := slices.IndexFunc(got.Affected, func(a compare.Affected) bool {
			return a.Area == "Labels that hide an object"
		})
		if i < 0 || !slices.Equal(got.Affected[i].Services, want) {
			w.Errorf("the Services affected are %+v, want %v by their labels", got.Affected, want)
		}
		for _, name := range want {
			if !slices.ContainsFunc(got.Differences, func(d compare.Difference) bool { return d.Service == name }) {
				w.Errorf("kube-proxy's rules for %s do not differ: %+v", name, got.Differences)
			}
		}
	})
}
