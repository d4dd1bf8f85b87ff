package chaos

import (
	"context"
	"errors"
	"fmt"
	"os"
	"regexp"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/sluice/sluice/test/lab"
)

// world is one API server and a node for each backend, named after it.
type world struct {
	t       *testing.T
	binary  string
	api     *lab.ControlPlane
	cluster *lab.Cluster
	nodes   []*node
	// mortal is the pod that dies, and toMortal the ways to its Service.
	mortal   *lab.Pod
	toMortal []route
	// mark is the last number that settle wrote.
	mark int32
	// failures counts the requests that evidence was asked for.
	failures atomic.Int32
}

// node is a lab node with its proxy, a pod that serves and one that asks.
type node struct {
	*lab.Node
	backend        lab.Backend
	server, client *lab.Pod
	options        lab.ProxyOptions
	// proxies has every process so far; the last one is running.
	proxies []*lab.Proxy
	routes  []route
	capture *capture

	mu      sync.Mutex
	flushes []*flush
}

func newWorld(t *testing.T) *world {
	w := &world{t: t}
	var err error
	w.binary, err = lab.ProxyBinary(t.TempDir())
	w.must(err)
	w.api, err = lab.StartControlPlane(t.Context(), lab.Thrifty)
	w.must(err)
	t.Cleanup(w.api.Close)
	w.cluster = w.newCluster()
	for i, backend := range lab.Backends {
		w.nodes = append(w.nodes, w.newNode(w.cluster.Nodes[i], backend))
	}
	t.Cleanup(w.keepLogs)
	w.createUntouched()
	w.createMortal()
	for _, n := range w.nodes {
		w.must(n.start())
	}
	for _, n := range w.nodes {
		w.must(n.proxy().WaitReady(t.Context(), patience))
	}
	return w
}

func (w *world) must(err error) {
	w.t.Helper()
	if err != nil {
		w.t.Fatal(err)
	}
}

func (w *world) newCluster() *lab.Cluster {
	var names []string
	for _, backend := range lab.Backends {
		names = append(names, string(backend))
	}
	cluster, err := lab.NewCluster(names...)
	w.must(err)
	w.t.Cleanup(cluster.Close)
	return cluster
}

func (w *world) newNode(labNode *lab.Node, backend lab.Backend) *node {
	n := &node{Node: labNode, backend: backend, options: w.proxyOptions(backend)}
	_, err := w.api.Client.CoreV1().Nodes().Create(w.t.Context(), n.Object(), metav1.CreateOptions{})
	w.must(err)
	var server *lab.Server
	n.server, server, err = n.AddServer(n.Name + "-server")
	w.must(err)
	// A flush loses the resets of the connections that are open, on any node of their path.
	server.ProbeIdleClients(20 * time.Millisecond)
	n.client, err = n.AddPod(n.Name + "-client")
	w.must(err)
	n.options.PathFirst, err = n.wrapRestore()
	w.must(err)
	w.capture(n)
	return n
}

func (w *world) proxyOptions(backend lab.Backend) lab.ProxyOptions {
	return lab.ProxyOptions{
		Binary: w.binary, Backend: backend, Kubeconfig: w.api.ProxyKubeconfig, Flags: []string{"--profiling"},
	}
}

func (n *node) start() error {
	proxy, err := n.StartProxy(n.options)
	if err == nil {
		n.proxies = append(n.proxies, proxy)
	}
	return err
}

func (n *node) proxy() *lab.Proxy { return n.proxies[len(n.proxies)-1] }

// keepLogs saves the logs of a failed run, which are too long to print.
func (w *world) keepLogs() {
	if !w.t.Failed() {
		return
	}
	for _, n := range w.nodes {
		var log strings.Builder
		for _, proxy := range n.proxies {
			log.WriteString(proxy.Log())
		}
		w.t.Logf("the proxies on %s logged to %s", n.Name, w.keep(n.Name+"-*.log", log.String()))
	}
}

// keep writes a temporary file that outlives the run, and returns its path.
func (w *world) keep(pattern, content string) string {
	file, err := os.CreateTemp("", "sluice-chaos-"+pattern)
	w.must(err)
	_, err = file.WriteString(content)
	w.must(errors.Join(err, file.Close()))
	return file.Name()
}

// settle returns once all proxies have written everything that the API server
// has now. Each kind's watch is ordered, so it is enough to change one more
// Service and one more slice, and to wait until both show in real traffic.
func (w *world) settle() {
	w.mark++
	w.setMark(w.mark)
}

func (w *world) setMark(mark int32) {
	w.t.Helper()
	ctx := w.t.Context()
	service := lab.Service(metav1.NamespaceDefault, "mark", corev1.ServiceTypeClusterIP, lab.TCP)
	service.Spec.Ports[0].Port, service.Spec.ClusterIPs = 1000+mark, clusterIPs(addressPool)
	service.Spec.ClusterIP = service.Spec.ClusterIPs[0]
	// The slice's part is the pod that answers.
	server := w.nodes[int(mark)%len(w.nodes)].server
	w.must(w.applyService(ctx, service))
	for _, family := range lab.Families {
		w.must(w.applySlice(ctx, lab.Slice(service, family, server.Endpoint(family))))
	}
	for _, n := range w.nodes {
		for _, family := range lab.Families {
			to := lab.ParseIPs(service.Spec.ClusterIPs...).Port(family, service.Spec.Ports[0].Port)
			w.must(lab.Eventually(ctx, patience, func() error {
				if result := n.client.Ask(lab.Request{To: to, Timeout: glance}); result.Backend != server.Name {
					return fmt.Errorf("%s has not caught up with the API server: %s is %s", n.Name, to, result)
				}
				return nil
			}))
		}
	}
}

// expectNoQuarantine holds since every object is valid: whatever made a write
// fail, no Service is to blame.
func (w *world) expectNoQuarantine() {
	for _, n := range w.nodes {
		for _, proxy := range n.proxies {
			if line := quarantineLine.FindString(proxy.Log()); line != "" {
				w.t.Errorf("%s blamed a Service for a fault: %s", n.Name, line)
			}
		}
	}
}

var quarantineLine = regexp.MustCompile(`.*in quarantine.*`)

// ruleset is a node's chains and rules, by family and table.
type ruleset map[string]lab.Rules

func readRules(n *lab.Node, backend lab.Backend) (ruleset, error) {
	set := ruleset{}
	for _, family := range lab.Families {
		for _, table := range tables {
			rules, err := n.Rules(backend, family, table)
			if err != nil {
				return nil, err
			}
			// Whether an empty built-in chain exists says nothing of the proxy.
			set[fmt.Sprint(family, " ", table)] = rules.Matching(`^-A |^:\S+ -$`)
		}
	}
	return set, nil
}

// baseline is what proxies that start on empty nodes write, at one mark.
type baseline struct {
	mark  int32
	rules map[lab.Backend]ruleset
}

func (w *world) freshRules() baseline {
	w.settle()
	twin := w.newCluster()
	defer twin.Close()
	fresh := baseline{w.mark, map[lab.Backend]ruleset{}}
	for i, backend := range lab.Backends {
		proxy, err := twin.Nodes[i].StartProxy(w.proxyOptions(backend))
		w.must(err)
		w.must(proxy.WaitReady(w.t.Context(), patience))
		fresh.rules[backend], err = readRules(twin.Nodes[i], backend)
		w.must(err)
		w.t.Logf("a fresh start on %s writes %d IPv4 nat lines", backend, len(fresh.rules[backend]["IPv4 nat"]))
	}
	return fresh
}

func (w *world) expectRules(fresh baseline) {
	w.t.Helper()
	w.setMark(fresh.mark)
	for _, n := range w.nodes {
		w.must(n.awaitRules(w.t.Context(), fresh.rules[n.backend]))
	}
}

func (n *node) awaitRules(ctx context.Context, want ruleset) error {
	return lab.Eventually(ctx, patience, func() error {
		got, err := readRules(n.Node, n.backend)
		if diff := cmp.Diff(want, got); err == nil && diff != "" {
			return fmt.Errorf("the rules on %s differ from a fresh start's (-fresh +got):\n%s", n.Name, diff)
		}
		return err
	})
}
