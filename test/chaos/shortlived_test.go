package chaos

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/netip"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer/protobuf"
	"k8s.io/apimachinery/pkg/types"

	"github.com/sluice/sluice/test/lab"
)

// liveAndDie creates Services with names and addresses never used before, lets
// both proxies write their rules, and deletes them.
//
// They go straight into etcd, from where the API server sends them to its
// watchers like any others. Its own create and delete cost ten times as much.
func (w *world) liveAndDie(first, end int) {
	for _, alive := range []bool{true, false} {
		requests, ctx := errgroup.WithContext(w.t.Context())
		requests.SetLimit(2)
		for i := first; i < end; i++ {
			requests.Go(func() error { return w.store(ctx, w.shortLivedObjects(i), alive) })
		}
		w.must(requests.Wait())
		w.settle()
		w.expectShortLived(first, alive)
		w.expectShortLived(end-1, alive)
	}
}

func (w *world) expectShortLived(i int, alive bool) {
	request := lab.Request{To: lab.ParseIPs(shortLivedService(i).Spec.ClusterIP).Port(lab.IPv4, lab.ServicePort)}
	request.Timeout = lateLimit // A lost SYN still fails it.
	if !alive {
		request.Timeout = glance / 10
	}
	for _, n := range w.nodes {
		if result := n.client.Ask(request); (result.Outcome == lab.Served) != alive {
			w.t.Fatalf("short-lived Service %d is %s on %s, want served=%t\n%s",
				i, result, n.Name, alive, w.evidence(n, result.Client))
		}
	}
}

// shortLivedService varies what a Service makes a proxy allocate: held ports, a
// health-check server, affinity lists. Its addresses and ports are ones that the
// API server gives to no other.
func shortLivedService(i int) *corev1.Service {
	service := lab.Service(metav1.NamespaceDefault, fmt.Sprint("short-lived-", i), corev1.ServiceTypeClusterIP, lab.TCP,
		lab.UDP)
	service.UID = types.UID(service.Name)
	spec := &service.Spec
	spec.ClusterIPs, spec.IPFamilies = clusterIPs(addressPool+1+i), []corev1.IPFamily{
		corev1.IPv4Protocol, corev1.IPv6Protocol,
	}
	spec.ClusterIP = spec.ClusterIPs[0]
	nodePort := int32(20000 + i%10000)
	switch i % 10 {
	case 0:
		spec.Type, spec.ExternalTrafficPolicy = corev1.ServiceTypeLoadBalancer, corev1.ServiceExternalTrafficPolicyLocal
		spec.HealthCheckNodePort = nodePort + 9
	case 1, 2:
		spec.Type = corev1.ServiceTypeNodePort
	case 3:
		spec.SessionAffinity = corev1.ServiceAffinityClientIP
	}
	if spec.Type != corev1.ServiceTypeClusterIP {
		spec.Ports[0].NodePort, spec.Ports[1].NodePort = nodePort, nodePort
	}
	return service
}

// shortLivedObjects returns what an API server would store, by key. Only IPv4
// has a slice, so IPv6 takes the path of a Service without endpoints.
func (w *world) shortLivedObjects(i int) map[string]runtime.Object {
	service := shortLivedService(i)
	slice := lab.Slice(service, lab.IPv4, w.nodes[0].server.Endpoint(lab.IPv4), w.nodes[1].server.Endpoint(lab.IPv4))
	objects := map[string]runtime.Object{
		"services/specs/default/" + service.Name: service,
		"endpointslices/default/" + slice.Name:   slice,
	}
	for _, ip := range service.Spec.ClusterIPs {
		objects["ipaddresses/"+ip] = &networkingv1.IPAddress{
			TypeMeta: metav1.TypeMeta{APIVersion: "networking.k8s.io/v1", Kind: "IPAddress"},
			ObjectMeta: metav1.ObjectMeta{Name: ip, CreationTimestamp: metav1.Now(), Labels: map[string]string{
				networkingv1.LabelIPAddressFamily: string(lab.FamilyOf(netip.MustParseAddr(ip))),
				networkingv1.LabelManagedBy:       "ipallocator.k8s.io",
			}},
			Spec: networkingv1.IPAddressSpec{
				ParentRef: &networkingv1.ParentReference{
					Resource: "services", Namespace: service.Namespace, Name: service.Name,
				},
			},
		}
	}
	return objects
}

// store puts or deletes objects in one transaction of etcd's JSON gateway.
func (w *world) store(ctx context.Context, objects map[string]runtime.Object, put bool) error {
	type operation map[string]map[string][]byte
	var operations []operation
	for name, object := range objects {
		key := []byte("/registry/" + name)
		if !put {
			operations = append(operations, operation{"requestDeleteRange": {"key": key}})
			continue
		}
		value, err := runtime.Encode(protobuf.NewSerializer(nil, nil), object)
		if err != nil {
			return err
		}
		operations = append(operations, operation{"requestPut": {"key": key, "value": value}})
	}
	body, err := json.Marshal(map[string][]operation{"success": operations})
	if err != nil {
		return err
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, w.api.EtcdURL+"/v3/kv/txn", bytes.NewReader(body))
	if err != nil {
		return err
	}
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	answer, err := io.ReadAll(response.Body)
	if response.StatusCode != http.StatusOK {
		return fmt.Errorf("etcd answers %s: %s", response.Status, answer)
	}
	return err
}
