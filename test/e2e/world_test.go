package e2e

import (
	"context"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/sluice/sluice/test/lab"
)

// patience bounds every wait. It is long so that a busy machine fails nothing.
var patience = func() time.Duration {
	if inGuest {
		return guestPatience
	}
	return 90 * time.Second
}()

// A world is one scenario's private cluster, and its namespace in the shared API
// server, which is all that its proxies see. It starts with no proxy running.
//
//	outside ──┬── node a ── pods a1, a2, client
//	          └── node b ── pods b1, b2
type world struct {
	*testing.T
	binary  string
	backend lab.Backend

	namespace string
	view      *lab.View

	a, b *lab.Node
	// Backends, which answer on lab.TargetPort and otherPort.
	a1, a2, b1, b2 *lab.Pod
	// Clients: a pod on node a, and a host whose default route is node a.
	client, outside *lab.Namespace
	pods            []*lab.Pod
	servers         map[*lab.Pod]*lab.Server

	// proxies has each node's latest proxy.
	proxies  map[*lab.Node]*lab.Proxy
	sentinel *corev1.Service
	// interceptors has the faults of the nftables plane, by their folders.
	interceptors map[string]func(*lab.Transaction)
}

const otherPort int32 = 8081

// scenario runs on Sluice with each backend, and on upstream's kube-proxy.
// That gets legacy: in a user namespace, nft refuses its larger writes.
func scenario(t *testing.T, play func(*world)) {
	sluiceScenario(t, play)
	variant(t, "upstream", upstreamBinary, lab.Legacy, play)
}

// sluiceScenario is for what upstream does differently or not at all.
func sluiceScenario(t *testing.T, play func(*world)) { onBackends(t, play, lab.Backends...) }

// iptablesScenario is for what only the iptables data plane has, such as
// its jumps.
func iptablesScenario(t *testing.T, play func(*world)) { onBackends(t, play, lab.IPTablesBackends...) }

// sharedIPTablesScenario is iptablesScenario for what upstream does too.
func sharedIPTablesScenario(t *testing.T, play func(*world)) {
	iptablesScenario(t, play)
	variant(t, "upstream", upstreamBinary, lab.Legacy, play)
}

// backendScenario is for what only one backend has.
func backendScenario(t *testing.T, backend lab.Backend, play func(*world)) {
	onBackends(t, play, backend)
}

func onBackends(t *testing.T, play func(*world), backends ...lab.Backend) {
	t.Parallel()
	for _, backend := range backends {
		variant(t, string(backend), sluiceBinary, backend, play)
	}
}

func variant(t *testing.T, name string, findBinary func() (string, error), backend lab.Backend, play func(*world)) {
	t.Run(name, func(t *testing.T) {
		t.Parallel()
		binary, err := findBinary()
		if err != nil {
			t.Fatal(err)
		}
		play(newWorld(t, binary, backend))
	})
}

var worlds atomic.Int32

func newWorld(t *testing.T, binary string, backend lab.Backend) *world {
	return newWorldIn(t, lab.NewCluster, binary, backend)
}

// A clusterMaker is lab.NewCluster or lab.NewRootlessCluster.
type clusterMaker func(nodeNames ...string) (*lab.Cluster, error)

func newWorldIn(t *testing.T, newCluster clusterMaker, binary string, backend lab.Backend) *world {
	w := &world{
		T: t, binary: binary, backend: backend, namespace: fmt.Sprint("w", worlds.Add(1)),
		proxies: map[*lab.Node]*lab.Proxy{}, servers: map[*lab.Pod]*lab.Server{},
		interceptors: map[string]func(*lab.Transaction){},
	}
	// Cleanups run last to first, and the first TempDir registers the removal of
	// all. It must follow the end of the proxies, whose wrappers write there.
	t.TempDir()
	cluster, err := newCluster(w.namespace+"-a", w.namespace+"-b")
	w.must(err)
	t.Cleanup(cluster.Close)
	w.a, w.b, w.outside = cluster.Nodes[0], cluster.Nodes[1], cluster.Outside
	w.a1, w.a2, w.b1, w.b2 = w.addPod(w.a, "a1"), w.addPod(w.a, "a2"), w.addPod(w.b, "b1"), w.addPod(w.b, "b2")
	w.client = w.addPod(w.a, "client").Namespace

	core := controlPlane.Client.CoreV1()
	_, err = core.Namespaces().
		Create(t.Context(), &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: w.namespace}}, metav1.CreateOptions{})
	w.must(err)
	for _, node := range cluster.Nodes {
		_, err := core.Nodes().Create(t.Context(), node.Object(), metav1.CreateOptions{})
		w.must(err)
		w.must(node.RefuseEveryDatagram())
	}
	t.Cleanup(func() { // NodePorts are the one thing that worlds can run out of.
		w.must(core.RESTClient().Delete().Namespace(w.namespace).Resource("services").Do(context.Background()).Error())
	})
	w.view, err = controlPlane.NewView(w.namespace)
	w.must(err)
	t.Cleanup(w.view.Close)
	return w
}

func (w *world) addPod(node *lab.Node, name string) *lab.Pod {
	w.Helper()
	pod, server, err := node.AddServer(name, otherPort)
	w.must(err)
	w.servers[pod], w.pods = server, append(w.pods, pod)
	return pod
}

func (w *world) must(err error) {
	w.Helper()
	if err != nil {
		w.Fatal(err)
	}
}

// eventually waits for a state that settle cannot wait for.
func (w *world) eventually(check func() error) {
	w.Helper()
	w.must(lab.Eventually(w.Context(), patience, check))
}

// options returns how this world runs its proxy.
func (w *world) options(flags ...string) lab.ProxyOptions {
	options := lab.ProxyOptions{Binary: w.binary, Backend: w.backend, Kubeconfig: w.view.Kubeconfig, Flags: flags}
	if !lab.IsSluice(w.binary) {
		options.Flags = append([]string{"--iptables-min-sync-period=0"}, flags...)
	}
	return options
}

// start runs the proxy on node a, in place of any earlier one, and waits for its rules.
func (w *world) start(flags ...string) *lab.Proxy {
	w.Helper()
	return w.startOn(w.a, w.options(flags...))
}

// startOn is start for any node and options.
func (w *world) startOn(node *lab.Node, options lab.ProxyOptions) *lab.Proxy {
	w.Helper()
	return w.awaitStart(w.launch(node, options), patience)
}

// awaitStart waits for a launched proxy's rules, and returns it or the one that had to replace it.
func (w *world) awaitStart(proxy *lab.Proxy, limit time.Duration) *lab.Proxy {
	w.Helper()
	for restarts := 0; ; restarts++ {
		w.must(proxy.WaitReady(w.Context(), limit))
		if restarts == 3 || !w.missedServiceCIDRs(proxy.Node, proxy.Options) {
			return proxy
		}
		proxy = w.launch(proxy.Node, proxy.Options)
	}
}

// missedServiceCIDRs reports whether kube-proxy's nftables mode has no guard for unused
// ClusterIPs. It leaves that out if the ServiceCIDRs arrive after its first write.
func (w *world) missedServiceCIDRs(node *lab.Node, options lab.ProxyOptions) bool {
	w.Helper()
	if lab.IsSluice(options.Binary) || !slices.Contains(options.Flags, nftablesMode) || apiRelease().Minor() < 33 {
		return false
	}
	rules, err := node.Run("nft", "list ruleset")
	w.must(err)
	return strings.Count(rules, "Drop traffic to unallocated ClusterIPs") < strings.Count(rules, " kube-proxy {")
}

// launch is startOn without the wait. A failed scenario shows the proxy's log.
func (w *world) launch(node *lab.Node, options lab.ProxyOptions) *lab.Proxy {
	w.Helper()
	w.must(controlPlane.AwaitCaches(w.Context(), w.namespace))
	if earlier := w.proxies[node]; earlier != nil {
		w.must(earlier.Stop())
	}
	options.Intercept = w.interceptors[options.PathFirst]
	proxy, err := node.StartProxy(options)
	w.must(err)
	w.proxies[node] = proxy
	w.Cleanup(func() {
		if w.Failed() {
			w.Logf("%s on %s logged:\n%s", options.Binary, node.Name, proxy.LogTail(25))
		}
	})
	return proxy
}

// isSluice reports whether the node's latest proxy is Sluice.
func (w *world) isSluice(node *lab.Node) bool {
	proxy := w.proxies[node]
	return proxy != nil && proxy.IsSluice
}

// rules reads a table of node a.
func (w *world) rules(family lab.Family, table string) lab.Rules {
	w.Helper()
	rules, err := w.a.Rules(w.backend, family, table)
	w.must(err)
	return rules
}

// iptables runs a command on node a, in both families.
func (w *world) iptables(args ...string) {
	w.Helper()
	for _, family := range lab.Families {
		_, err := w.a.IPTables(w.backend, family, args...)
		w.must(err)
	}
}

// metrics scrapes node a's proxy.
func (w *world) metrics() lab.Metrics {
	w.Helper()
	metrics, err := w.proxies[w.a].Metrics()
	w.must(err)
	return metrics
}

// awaitLog waits until node a's proxy has logged a line that matches.
func (w *world) awaitLog(pattern string) {
	w.Helper()
	re := regexp.MustCompile(pattern)
	w.eventually(func() error {
		if !re.MatchString(w.proxies[w.a].Log()) {
			return fmt.Errorf("no log line matches %s", re)
		}
		return nil
	})
}
