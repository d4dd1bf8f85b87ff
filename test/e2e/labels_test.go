package e2e

import (
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/test/lab"
)

func TestEachLabelHidesOneKindOfObject(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		web := w.bareService("web", func(s *corev1.Service) { s.Labels = map[string]string{corev1.IsHeadlessService: ""} })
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
