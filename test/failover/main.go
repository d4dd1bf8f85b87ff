// Command failover measures what clients see when an endpoint dies, under Sluice,
// kube-proxy and HAProxy, and what failover costs. See docs/benchmarking.md.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"slices"
	"strings"
	"syscall"
	"time"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/sluice/sluice/test/lab"
)

const patience = time.Minute

var (
	sluice  = flag.String("sluice", "bin/sluice", "the binary to measure")
	measure = flag.String("measure", "faults,cost,flood", "what to measure")
	chart   = flag.String("chart", "", "where to write a chart of failures over time, as SVG")
)

// A proxy is what stands between the clients and the pods.
type proxy struct {
	name    string
	binary  string // empty for HAProxy
	backend lab.Backend
	flags   []string
}

// bench has what all measurements share.
type bench struct {
	api      *lab.ControlPlane
	upstream string
	sites    int
}

func main() {
	flag.Parse()
	lab.Enter()
	if err := run(); err != nil {
		fmt.Fprintln(os.Stderr, "failover:", err)
		os.Exit(1)
	}
}

func run() (err error) {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM)
	defer stop()
	var b bench
	if b.upstream, err = lab.FindBinary("kube-proxy"); err != nil {
		return err
	}
	if b.api, err = lab.StartControlPlane(ctx, lab.Thrifty); err != nil {
		return err
	}
	defer b.api.Close()
	measurements := map[string]func(context.Context) error{"faults": b.faults, "cost": b.cost, "flood": b.flood}
	for name := range strings.SplitSeq(*measure, ",") {
		if measurements[name] == nil {
			return fmt.Errorf("there is no measurement %q", name)
		}
		if err := measurements[name](ctx); err != nil {
			return fmt.Errorf("%s: %w", name, err)
		}
	}
	return nil
}

func sluices() []proxy {
	return []proxy{
		{name: "Sluice, iptables-legacy", binary: *sluice, backend: lab.Legacy},
		{name: "Sluice, iptables-nft", binary: *sluice, backend: lab.NFT},
		{name: "Sluice, nftables", binary: *sluice, backend: lab.NFTables, flags: []string{nftablesMode}},
	}
}

const nftablesMode = "--proxy-mode=nftables"

// A site is a proxy's own cluster: a client and one pod on its node, and two pods on another.
type site struct {
	proxy
	*lab.Cluster
	bench     *bench
	namespace string
	node      *lab.Node
	client    *lab.Pod
	pods      []*lab.Pod
	process   *lab.Proxy
	view      *lab.View
}

func (b *bench) newSite(ctx context.Context, p proxy) (s *site, err error) {
	b.sites++
	s = &site{proxy: p, bench: b, namespace: fmt.Sprint("site", b.sites)}
	if s.Cluster, err = lab.NewCluster(s.namespace+"-a", s.namespace+"-b"); err != nil {
		return nil, err
	}
	s.node = s.Nodes[0]
	for i, node := range []*lab.Node{s.node, s.Nodes[1], s.Nodes[1]} {
		pod, _, err := node.AddServer(fmt.Sprint("pod", i))
		if err != nil {
			return s, err
		}
		s.pods = append(s.pods, pod)
	}
	core, options := b.api.Client.CoreV1(), metav1.CreateOptions{}
	_, namespaceErr := core.Namespaces().Create(ctx,
		&corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: s.namespace}}, options)
	_, nodeErr := core.Nodes().Create(ctx, s.node.Object(), options)
	s.client, err = s.node.AddPod("client")
	return s, errors.Join(namespaceErr, nodeErr, err)
}

// close may be called on a site that newSite has left unfinished.
func (s *site) close() {
	if s != nil {
		s.Close()
		if s.view != nil {
			s.view.Close()
		}
	}
}

// expose creates an IPv4 Service for TCP and UDP.
func (s *site) expose(
	ctx context.Context, name string, port, targetPort int32, endpoints ...discoveryv1.Endpoint,
) (lab.Request, error) {
	service := lab.Service(s.namespace, name, corev1.ServiceTypeClusterIP, lab.TCP, lab.UDP)
	for i := range service.Spec.Ports {
		service.Spec.Ports[i].Port, service.Spec.Ports[i].TargetPort.IntVal = port, targetPort
	}
	client := s.bench.api.Client
	service, err := client.CoreV1().Services(s.namespace).Create(ctx, service, metav1.CreateOptions{})
	if err != nil {
		return lab.Request{}, err
	}
	_, err = client.DiscoveryV1().EndpointSlices(s.namespace).
		Create(ctx, lab.Slice(service, lab.IPv4, endpoints...), metav1.CreateOptions{})
	return lab.Request{To: lab.ParseIPs(service.Spec.ClusterIPs...).Port(lab.IPv4, port)}, err
}

func endpoints(pods ...*lab.Pod) (list []discoveryv1.Endpoint) {
	for _, pod := range pods {
		list = append(list, pod.Endpoint(lab.IPv4))
	}
	return list
}

func (s *site) startProxy(ctx context.Context) (err error) {
	if s.view, err = s.bench.api.NewView(s.namespace); err != nil {
		return err
	}
	s.process, err = s.node.StartProxy(lab.ProxyOptions{
		Binary: s.binary, Backend: s.backend, Kubeconfig: s.view.Kubeconfig, Flags: s.flags,
	})
	if err != nil {
		return err
	}
	return s.process.WaitReady(ctx, patience)
}

func printRow(cells ...string) { fmt.Println("|", strings.Join(cells, " | "), "|") }

func printHeader(cells ...string) {
	fmt.Println()
	printRow(cells...)
	fmt.Println("|" + strings.Repeat("---|", len(cells)))
}

func median(values []float64) float64 { return slices.Sorted(slices.Values(values))[len(values)/2] }
