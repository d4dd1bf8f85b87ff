package proxier

import (
	"context"
	"errors"
	"fmt"
	"testing"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"

	mt "github.com/sluice/sluice/internal/model/modeltest"
)

func serviceWithPorts(n int) *Update {
	service, slice := mt.Service("wide", "10.96.0.1"), mt.Slice("wide", "10.244.2.1", "10.244.2.2")
	service.Spec.Ports, slice.Ports = nil, nil
	for i := range int32(n) {
		service.Spec.Ports = append(service.Spec.Ports, corev1.ServicePort{Name: fmt.Sprint("p", i), Port: 1 + i})
		slice.Ports = append(slice.Ports, discoveryv1.EndpointPort{Name: new(fmt.Sprint("p", i)), Port: new(1 + i)})
	}
	return (*Update)(mt.List([]*corev1.Service{service}, slice))
}

// Allocations stand in for time, which a busy machine would distort.
func TestExplainIsLinearInThePorts(t *testing.T) {
	perPort := func(ports int) float64 {
		u := serviceWithPorts(ports)
		return testing.AllocsPerRun(1, func() {
			answer, err := ExplainOffline(testConfig, u, Query{Target: "ns/wide"})
			if err != nil || len(answer.Frontends) != ports {
				t.Fatalf("%d frontends of %d: %v", len(answer.Frontends), ports, err)
			}
		}) / float64(ports)
	}
	if few, many := perPort(100), perPort(1000); many > 2*few {
		t.Errorf("%.0f allocations for each of 1,000 ports, and %.0f for each of 100", many, few)
	}
}

func TestReadersTakeNoLockOfTheLoopAndExplainCanBeCancelled(t *testing.T) {
	p, stop := start(t, testConfig)
	defer stop()
	p.Apply(serviceWithPorts(3))
	await(t, p, idle)

	p.applying.Lock()
	defer p.applying.Unlock()
	for _, f := range p.families {
		f.queue.mu.Lock()
		defer f.queue.mu.Unlock()
	}
	answer, err := p.Explain(Query{Target: "ns/wide"})
	if err != nil || len(answer.Frontends) != 3 || !p.Health().Ready || p.scrape().Families[0].Services != 1 ||
		len(p.ServiceNames()) != 1 {
		t.Errorf("got %+v, %v and %+v", answer, err, p.Status())
	}
	gone, cancel := context.WithCancel(t.Context())
	cancel()
	answer, err = p.ExplainContext(gone, Query{Target: "ns/wide"})
	if !errors.Is(err, context.Canceled) || len(answer.Frontends) > 0 {
		t.Errorf("a cancelled query gave %d frontends and %v", len(answer.Frontends), err)
	}
}
