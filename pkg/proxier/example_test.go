package proxier_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"time"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/sluice/sluice/pkg/proxier"
)

// objects stands for a program's own source: one Service with one endpoint.
func objects() *proxier.Update {
	var u proxier.Update
	u.SetNode(&corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: "node-1"}})
	u.SetService(&corev1.Service{
		ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: "web"},
		Spec:       corev1.ServiceSpec{ClusterIP: "10.96.0.10", Ports: []corev1.ServicePort{{Name: "http", Port: 80}}},
	})
	u.SetEndpointSlice(&discoveryv1.EndpointSlice{
		ObjectMeta: metav1.ObjectMeta{
			Namespace: "shop", Name: "web-1", Labels: map[string]string{discoveryv1.LabelServiceName: "web"},
		},
		AddressType: discoveryv1.AddressTypeIPv4,
		Ports:       []discoveryv1.EndpointPort{{Name: new("http"), Port: new(int32(8080))}},
		Endpoints:   []discoveryv1.Endpoint{{Addresses: []string{"10.244.1.5"}}},
	})
	// Nothing is written until both kinds have been listed in full.
	u.ReplaceServices()
	u.ReplaceEndpointSlices()
	return &u
}

// This serves a Service, and asks where its connections go. It writes real
// rules, so it needs CAP_NET_ADMIN; try it in a network namespace of its own.
func Example() {
	ctx, stop := context.WithCancel(context.Background())
	p, err := proxier.New(ctx, proxier.DefaultConfig("node-1"))
	if err != nil {
		log.Fatal(err)
	}
	stopped := make(chan error)
	go func() { stopped <- p.Run(ctx) }()

	p.Apply(objects())
	for !p.Health().Ready {
		time.Sleep(10 * time.Millisecond)
	}
	answer, err := p.Explain(proxier.Query{Target: "shop/web"})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(answer.Frontends[0].Verdict, "to", answer.Frontends[0].Endpoints[0].Address)

	stop() // The rules stay until Cleanup.
	if err := errors.Join(<-stopped, proxier.Cleanup(context.Background(), "")); err != nil {
		log.Fatal(err)
	}
	// Output: forwarded to 10.244.1.5:8080
}

// This needs no privileges, and touches no kernel.
func ExampleExplainOffline() {
	answer, err := proxier.ExplainOffline(proxier.DefaultConfig("node-1"), objects(),
		proxier.Query{Target: "10.96.0.10:443"})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(answer.Frontends[0].Verdict, answer.Suggestions)
	// Output: not-a-service [10.96.0.10:80/TCP]
}
