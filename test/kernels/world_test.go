//go:build kernels

package kernels

import (
	"bytes"
	"encoding/json"
	"fmt"
	"maps"
	"net/netip"
	"os"
	"path/filepath"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/sluice/sluice/pkg/report"
	"github.com/sluice/sluice/test/lab"
)

// patience bounds every wait. It is long so that a busy machine fails nothing.
const patience = 3 * time.Minute

var sluice = os.Getenv("SLUICE_TEST_PROXY")

func TestMain(m *testing.M) {
	lab.Enter()
	m.Run()
}

// A plane is one way for Sluice to program the kernel.
type plane struct {
	name, dataplane string
	backend         lab.Backend
}

var planes = []plane{
	{"nft", "iptables", lab.NFT},
	{"legacy", "iptables", lab.Legacy},
	{"nftables", "nftables", lab.NFTables},
}

// A world is a cluster with Sluice on node a.
//
//	outside ──┬── node a ── pods a1, client
//	          └── node b ── pod b1
type world struct {
	*testing.T
	*cluster
}

type cluster struct {
	plane
	a, b            *lab.Node
	a1, b1          *lab.Pod
	client, outside *lab.Namespace
	manifests       string
	services        int
	proxy           *lab.Proxy
}

func newWorld(t *testing.T, p plane) world {
	w := world{t, &cluster{plane: p, manifests: t.TempDir()}}
	nodes, err := lab.NewCluster("a", "b")
	w.must(err)
	t.Cleanup(nodes.Close)
	w.a, w.b, w.outside = nodes.Nodes[0], nodes.Nodes[1], nodes.Outside
	w.a1, w.b1, w.client = w.addPod(w.a, "a1"), w.addPod(w.b, "b1"), w.addPod(w.a, "client").Namespace
	w.must(w.a.RefuseEveryDatagram())
	w.save("node", w.a.Object())
	return w
}

func (w world) must(err error) {
	w.Helper()
	if err != nil {
		w.Fatal(err)
	}
}

func (w world) eventually(check func() error) {
	w.Helper()
	w.must(lab.Eventually(w.Context(), patience, check))
}

func (w world) addPod(node *lab.Node, name string) *lab.Pod {
	w.Helper()
	pod, _, err := node.AddServer(name)
	w.must(err)
	return pod
}

// start runs Sluice, in place of any earlier one, and waits for its rules.
func (w world) start(flags ...string) {
	w.Helper()
	if w.proxy != nil {
		w.must(w.proxy.Stop())
	}
	var err error
	w.proxy, err = w.a.StartProxy(lab.ProxyOptions{
		Binary: sluice, Backend: w.backend, Env: []string{"SLUICE_DATAPLANE=" + w.dataplane},
		Flags: append([]string{"--manifests=" + w.manifests}, flags...),
	})
	w.must(err)
	w.must(w.proxy.WaitReady(w.Context(), patience))
}

func (w world) run(name string, args ...string) string {
	w.Helper()
	out, err := w.a.Run(name, args...)
	w.must(err)
	return out
}

func (w world) status() (status report.Status) {
	w.Helper()
	out, runErr := w.a.Run(sluice, "status", "-o", "json") // Its exit status restates the answer.
	if err := json.Unmarshal([]byte(out), &status); err != nil {
		w.Fatal(runErr, err)
	}
	return status
}

// save replaces a manifest file in one step.
func (w world) save(name string, items ...any) {
	w.Helper()
	var documents [][]byte
	for _, item := range items {
		data, err := json.Marshal(item)
		w.must(err)
		documents = append(documents, data)
	}
	draft := filepath.Join(w.a.Dir, "draft")
	w.must(os.WriteFile(draft, bytes.Join(documents, []byte("\n---\n")), 0o600))
	w.must(os.Rename(draft, filepath.Join(w.manifests, name+".yaml")))
}

// A service is a dual-stack load balancer for TCP, UDP and SCTP.
type service struct {
	*corev1.Service
	clusterIP, nodePort, balancer frontend
}

// A frontend is a port on an address of each family.
type frontend struct {
	ips  lab.IPs
	port int32
}

func (w world) newService(name string) service {
	w.services++
	n := w.services
	s := service{
		Service:   lab.Service("default", name, corev1.ServiceTypeLoadBalancer, lab.TCP, lab.UDP, corev1.ProtocolSCTP),
		clusterIP: frontend{lab.ParseIPs(fmt.Sprint("10.96.1.", n), fmt.Sprint("fd00:10:96::1:", n)), lab.ServicePort},
		nodePort:  frontend{w.a.IPs, int32(30000 + 7*n)},
		balancer:  frontend{lab.ParseIPs(fmt.Sprint("203.0.113.", n), fmt.Sprint("2001:db8:1::", n)), lab.ServicePort},
	}
	s.Spec.ClusterIPs = s.clusterIP.ips.Strings()
	s.Spec.ClusterIP = s.Spec.ClusterIPs[0]
	for i := range s.Spec.Ports {
		s.Spec.Ports[i].NodePort = s.nodePort.port
	}
	for _, ip := range s.balancer.ips.Strings() {
		s.Status.LoadBalancer.Ingress = append(s.Status.LoadBalancer.Ingress, corev1.LoadBalancerIngress{IP: ip})
	}
	return s
}

// put saves a Service with these pods as its endpoints.
func (w world) put(s service, pods ...*lab.Pod) service {
	w.Helper()
	objects := []any{s.Service}
	for _, family := range lab.Families {
		slice := lab.Slice(s.Service, family)
		for _, pod := range pods {
			slice.Endpoints = append(slice.Endpoints, pod.Endpoint(family))
		}
		objects = append(objects, slice)
	}
	w.save(s.Name, objects...)
	return s
}

func (f frontend) requests(protocols ...corev1.Protocol) []lab.Request {
	var requests []lab.Request
	for _, family := range lab.Families {
		for _, protocol := range protocols {
			requests = append(requests, lab.Request{Protocol: protocol, To: f.ips.Port(family, f.port)})
		}
	}
	return requests
}

// sees maps the pods that must answer to the client's addresses as they see them.
type sees map[*lab.Pod]lab.IPs

// awaitServed waits until, over TCP and UDP in both families, a whole run of
// requests is answered by all of the pods and by no other.
func (w world) awaitServed(from *lab.Namespace, to frontend, pods sees) {
	w.Helper()
	for _, request := range to.requests(lab.TCP, lab.UDP) {
		w.awaitAnswers(from, request, pods)
	}
}

func (w world) awaitAnswers(from *lab.Namespace, request lab.Request, pods sees) {
	w.Helper()
	want := map[string]netip.Addr{}
	for pod, source := range pods {
		want[pod.Name] = source[lab.FamilyOf(request.To.Addr())]
	}
	w.eventually(func() error {
		got := map[string]netip.Addr{}
		for range 10 {
			result := from.Ask(request)
			if result.Outcome != lab.Served || result.Source != want[result.Backend] {
				return fmt.Errorf("%s to %s was %s, want pods and sources %v", from.Name, request, result, want)
			}
			got[result.Backend] = result.Source
		}
		if !maps.Equal(got, want) {
			return fmt.Errorf("%s to %s reached only %v of %v", from.Name, request, got, want)
		}
		return nil
	})
}

// awaitOutcome is awaitServed for requests that no pod should answer.
func (w world) awaitOutcome(from *lab.Namespace, to frontend, want lab.Outcome) {
	w.Helper()
	for _, request := range to.requests(lab.TCP, lab.UDP) {
		request.Timeout = 900 * time.Millisecond
		w.eventually(func() error {
			if result := from.Ask(request); result.Outcome != want {
				return fmt.Errorf("%s to %s was %s, want %s", from.Name, request, result, want)
			}
			return nil
		})
	}
}
