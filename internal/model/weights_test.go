package model_test

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"

	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/model/liveness"
	"github.com/sluice/sluice/internal/model/modeltest"
	"github.com/sluice/sluice/pkg/ipfamily"
)

var fromHere = model.Viewpoint{Family: ipfamily.IPv4, NodeName: "here", Zone: "a"}

// weighing returns a slice of the Service "web" for each text, which is a weight and endpoints between commas.
func weighing(texts ...string) (list []*discoveryv1.EndpointSlice) {
	for i, text := range texts {
		weight, endpoints, _ := strings.Cut(text, ":")
		slice := modeltest.Slice("web", strings.Split(endpoints, ",")...)
		slice.Name, slice.Annotations = fmt.Sprint("web-", i), map[string]string{model.AnnotationWeight: weight}
		list = append(list, slice)
	}
	return list
}

func slowStart(value string) func(*corev1.Service) {
	return func(s *corev1.Service) { s.Annotations = map[string]string{model.AnnotationSlowStart: value} }
}

// spreadOf writes the last byte of each endpoint's address, and its weight.
func spreadOf(set []netip.AddrPort, weights model.Weights) string {
	var words []string
	for _, e := range set {
		words = append(words, fmt.Sprint(e.Addr().As4()[3], "=", weights.Of(e)))
	}
	return strings.Join(words, " ")
}

func TestSlicesGiveWeights(t *testing.T) {
	service := modeltest.Service("web", "10.96.0.1", func(s *corev1.Service) {
		s.Spec.ExternalTrafficPolicy = corev1.ServiceExternalTrafficPolicyLocal
	})
	dead := func(_ model.Protocol, e netip.AddrPort) (why liveness.Ejection) {
		if e.Addr().As4()[3] == 9 {
			why.Cause = liveness.FailsProbes
		}
		return why
	}
	for name, c := range map[string]struct {
		slices         []string
		cluster, local string
		localReady     int
	}{
		"in lowest terms":  {[]string{"90:10.0.0.1 on=here", "10:10.0.0.3 on=here"}, "1=9 3=1", "1=9 3=1", 2},
		"0 takes none":     {[]string{"0:10.0.0.1 on=here", ":10.0.0.2 on=here"}, "2=1", "2=1", 1},
		"unless all are 0": {[]string{"0:10.0.0.1 on=here,10.0.0.2"}, "1=1 2=1", "1=1", 1},
		"or all here":      {[]string{"0:10.0.0.1 on=here", "5:10.0.0.2"}, "2=1", "1=1", 0},
		"or all ready":     {[]string{"0:10.0.0.1", "5:10.0.0.2 draining"}, "1=1", "", 0},
		"or all alive":     {[]string{"0:10.0.0.1", "5:10.0.0.9"}, "1=1", "", 0},
		"0 leaves a zone":  {[]string{"0:10.0.0.1 zone=a", "1:10.0.0.2 zone=b"}, "2=1", "", 0},
		"within a zone":    {[]string{"2:10.0.0.1 zone=a", "3:10.0.0.2 zone=a,10.0.0.3 zone=b"}, "1=2 2=3", "", 0},
		"the larger copy":  {[]string{"0:10.0.0.1", "4:10.0.0.1", "1:10.0.0.2"}, "1=4 2=1", "", 0},
		"wrong ones are 1": {[]string{"1001:10.0.0.1", "-1:10.0.0.2", "1000:10.0.0.4"}, "1=1 2=1 4=1000", "", 0},
	} {
		r := modeltest.Entry(service, weighing(c.slices...)...).Resolve(fromHere, dead)
		r.Weigh(model.Observed{})
		p := r.Ports[0]
		cluster, local := spreadOf(p.Cluster, p.ClusterWeights), spreadOf(p.Local, p.LocalWeights)
		if cluster != c.cluster || local != c.local || r.LocalReady != c.localReady {
			t.Errorf("%s: got %q, %q here and %d ready here; want %+v", name, cluster, local, r.LocalReady, c)
		}
		if p.Serving[0].Addr().As4()[3] != 1 {
			t.Errorf("%s: only %v keep their flows", name, p.Serving)
		}
	}
}

func TestWrongAnnotationsFallBack(t *testing.T) {
	padded := " 60s\n"
	for value, wrong := range map[string]bool{
		"": false, "0": false, padded: false, "24h": false, "60": true, "-1s": true, "25h": true,
		strings.Repeat("1s", 100): true,
	} {
		entry := modeltest.Entry(modeltest.Service("web", "10.96.0.1", slowStart(value)), weighing("heavy:10.0.0.1")...)
		got := fmt.Sprint(model.Scheduling{}.Fallbacks(entry))
		if strings.Contains(got, "sluice/slow-start is 0s") != wrong || wrong && entry.Service.SlowStart != 0 ||
			!strings.Contains(got, `sluice/weight of slice web-0 is 1, not "heavy"`) {
			t.Errorf("%q: got %s", value, got)
		}
	}
}

func TestASlowStartRisesFromATenth(t *testing.T) {
	service, start := modeltest.Service("web", "10.96.0.1", slowStart("90s")), time.Now()
	name, store, warmups := model.Name{Namespace: "ns", Name: "web"}, model.NewStore(), model.NewWarmups()
	for _, step := range []struct {
		second          int
		endpoints, want string
	}{
		{0, "10.0.0.1,10.0.0.2 unready", "1=1"}, // Those of the first list are warm.
		{10, "10.0.0.1,10.0.0.2", "1=10 2=1"},
		{55, "", "1=10 2=5"},
		{60, "10.0.0.1,10.0.0.2,10.0.0.3", "1=10 2=6 3=1"},
		{70, "10.0.0.2,10.0.0.3", "2=1 3=1"}, // All are new.
		{100, "", "2=10 3=5"},
		{150, "", "2=1 3=1"},
		{151, "10.0.0.2,10.0.0.3 unready", "2=1"},
		{152, "10.0.0.2,10.0.0.3", "2=10 3=1"},
	} {
		now, wasComplete := start.Add(time.Duration(step.second)*time.Second), store.Complete()
		if step.endpoints != "" {
			changes, _ := store.Apply(modeltest.List([]*corev1.Service{service}, weighing(":"+step.endpoints)...))
			warmups.Follow(store.Snapshot, changes, wasComplete, now)
		} else if warmer := warmups.Advance(now); !slices.Equal(warmer, []model.Name{name}) {
			t.Errorf("%+v: warmer are %v", step, warmer)
		}
		r := store.Entry(name).Resolve(fromHere, nil)
		r.Weigh(model.Observed{Warmth: warmups.Of(name)})
		if got := spreadOf(r.Ports[0].Cluster, r.Ports[0].ClusterWeights); got != step.want {
			t.Errorf("%+v: got %s", step, got)
		}
	}
	if warmups.Advance(start.Add(time.Hour)); warmups.UnderWay() {
		t.Error("a slow start never ends")
	}
}

// Three connections follow each change between 8 and 9 endpoints. Whatever the endpoint
// at which a node begins, each of the 8 gets about its 14 of 120.
func TestTurnsStayEvenUnderChurn(t *testing.T) {
	for offset := range 8 * 9 {
		// A removal by withdrawal is no turn of its own.
		for _, changesPerTurn := range []int{1, 2} {
			counts := make([]int, 9)
			for change := range 40 {
				n := 9 - change%2
				for i := range 3 {
					counts[(offset+model.Turn(1+change/changesPerTurn).Start(n)+i)%n]++
				}
			}
			if slices.Min(counts[:8]) < 10 || slices.Max(counts) > 18 {
				t.Errorf("offset %d, %d changes a turn: got %v", offset, changesPerTurn, counts)
			}
		}
	}
}

// Silent endpoints may be overloaded ones. Half may go, of those that share the load.
func TestEndpointsOfWeightZeroLetNoMoreBeEjected(t *testing.T) {
	entry := modeltest.Entry(modeltest.Service("web", "10.96.0.1"),
		weighing("1:10.0.0.1,10.0.0.2,10.0.0.3,10.0.0.4", "0:10.0.0.5,10.0.0.6,10.0.0.7,10.0.0.8")...)
	for silent, want := range []string{
		"1=1 2=1 3=1 4=1", "2=1 3=1 4=1", "3=1 4=1", "3=1 4=1", "5=1 6=1 7=1 8=1",
	} {
		r := entry.Resolve(fromHere, func(_ model.Protocol, e netip.AddrPort) (why liveness.Ejection) {
			if int(e.Addr().As4()[3]) <= silent {
				why.Cause = liveness.Silent
			}
			return why
		})
		if got := spreadOf(r.Ports[0].Cluster, nil); got != want {
			t.Errorf("with %d silent: got %s, want %s", silent, got, want)
		}
	}
}
