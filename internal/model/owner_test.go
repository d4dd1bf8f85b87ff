package model_test

import (
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/sluice/sluice/internal/model"
	mt "github.com/sluice/sluice/internal/model/modeltest"
)

func TestSlicesOfAnEarlierService(t *testing.T) {
	slice := func(name string, owner types.UID, endpoints ...string) *discoveryv1.EndpointSlice {
		s := mt.Slice("web", endpoints...)
		s.Name = name
		if owner != "" {
			mt.OwnedBy(owner, s)
		}
		return s
	}
	for _, c := range []struct {
		name               string
		uid                types.UID
		other              *discoveryv1.EndpointSlice
		cluster, inherited string
	}{
		{"serve while it has none", "new", slice("older", "older", "10.0.0.2"), "1 2", "old older"},
		{"give way to its own", "new", slice("own", "new", "10.0.0.2"), "2", ""},
		{"give way to its own empty one", "new", slice("own", "new"), "", ""},
		{"stay beside one of the other family", "new", slice("own", "new", "fd00::2"), "1", "old"},
		{"stay beside one without an owner", "new", slice("by-hand", "", "10.0.0.2"), "1 2", "old"},
		{"cannot be told without a UID", "", slice("by-hand", "", "10.0.0.2"), "1 2", ""},
	} {
		service := mt.Service("web", "10.96.0.1 fd00:96::1", func(s *corev1.Service) { s.UID = c.uid })
		entry := mt.Entry(service, slice("old", "old", "10.0.0.1"), c.other)
		cluster := lastBytes(entry.Resolve(here, nil).Ports[0].Cluster)
		inherited := strings.Join(entry.InheritedSlices(here.Family), " ")
		if cluster != c.cluster || inherited != c.inherited || lastBytes(entry.ProbeTargets(here)) != c.cluster {
			t.Errorf("%s: endpoints %q and inherited slices %q, want %q and %q", c.name, cluster, inherited, c.cluster,
				c.inherited)
		}
		first := entry.Describe(entry.Service.Ports[0], here)
		if first[len(first)-1].Stale != !strings.Contains(c.cluster, "1") {
			t.Errorf("%s: described as %+v", c.name, first)
		}
	}
}

func TestEachLabelHidesOneKindOfObject(t *testing.T) {
	for label, want := range map[string][2]bool{
		model.LabelProxyName: {false, true}, corev1.IsHeadlessService: {true, false},
	} {
		service, slice := mt.Service("web", "10.96.0.1"), mt.Slice("web", "10.0.0.1")
		service.Labels, slice.Labels[label] = map[string]string{label: ""}, ""
		if got := [2]bool{model.NewService(service) != nil, model.NewSlice(slice) != nil}; got != want {
			t.Errorf("with %s, the Service and the slice are used: %v, want %v", label, got, want)
		}
	}
}
