package main

import (
	"bytes"
	"context"
	"fmt"
	"net"
	"net/http"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/sluice/sluice/internal/ask/cli"
	"github.com/sluice/sluice/internal/ask/health"
	"github.com/sluice/sluice/pkg/report"
	"github.com/sluice/sluice/test/lab"
)

const patience = 2 * time.Minute

// api is a real API server, whose pod proxy leads to simulated nodes.
var api *lab.ControlPlane

// pluginEnv makes the test binary run as the plugin.
const pluginEnv = "SLUICE_TEST_AS_PLUGIN"

func TestMain(m *testing.M) {
	if os.Getenv(pluginEnv) != "" {
		main()
	}
	lab.Enter()
	options := lab.Thrifty
	options.APIServerFlags = append([]string{"--allow-privileged"}, options.APIServerFlags...)
	var err error
	api, err = lab.StartControlPlane(context.Background(), options)
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	defer api.Close()
	m.Run()
}

// world is one test's namespace, and the nodes that have its name as a label.
type world struct {
	testing.TB
	name string
}

var worlds atomic.Int32

func newWorld(t testing.TB) *world {
	w := &world{t, fmt.Sprint("w", worlds.Add(1))}
	_, err := api.Client.CoreV1().Namespaces().
		Create(t.Context(), &corev1.Namespace{ObjectMeta: w.meta(w.name)}, metav1.CreateOptions{})
	w.must(err)
	return w
}

func (w *world) must(err error) {
	w.Helper()
	if err != nil {
		w.Fatal(err)
	}
}

func (w *world) meta(name string) metav1.ObjectMeta {
	return metav1.ObjectMeta{Name: name, Labels: map[string]string{"world": w.name}}
}

// proxy is a simulated Sluice: the real /progress, on a status that a test sets.
type proxy struct {
	mu     sync.Mutex
	status report.Status
	asked  atomic.Int32
}

func newProxy(committed report.Versions) *proxy {
	return &proxy{status: report.Status{
		Version: "v1.2.3", Healthy: true, Synced: true, Committed: committed,
		Source: report.Source{Kind: report.SourceAPI}, Families: []report.Family{{Name: "IPv4"}, {Name: "IPv6"}},
	}}
}

func (p *proxy) with(change func(*report.Status)) *proxy {
	p.mu.Lock()
	defer p.mu.Unlock()
	change(&p.status)
	return p
}

func (p *proxy) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.asked.Add(1)
	health.WithProgress(http.NotFoundHandler(), func() report.Status { return p.status }).ServeHTTP(w, r)
}

// routes is a proxy that has only these routes, and answers them with a code.
func routes(code int, paths ...string) http.Handler {
	mux := http.NewServeMux()
	for _, path := range paths {
		mux.HandleFunc(path, func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(code) })
	}
	return mux
}

var (
	upstream = routes(http.StatusOK, "/healthz", "/livez")
	silent   = http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() })
)

// addNode makes a Ready node with a proxy.
func (w *world) addNode(name string, proxy http.Handler, edits ...func(*corev1.Pod)) {
	w.Helper()
	w.must(w.createNode(name, corev1.ConditionTrue))
	w.must(w.createPod(name, name, proxy, edits...))
}

func (w *world) createNode(name string, ready corev1.ConditionStatus) error {
	node := &corev1.Node{ObjectMeta: w.meta(w.name + "-" + name)}
	node.Status.Conditions = []corev1.NodeCondition{{Type: corev1.NodeReady, Status: ready}}
	_, err := api.Client.CoreV1().Nodes().Create(w.Context(), node, metav1.CreateOptions{})
	return err
}

// createPod serves proxy on a port of its own, on the loopback device. The API
// server does not proxy to 127.0.0.1, so that device's other address is used.
func (w *world) createPod(name, node string, proxy http.Handler, edits ...func(*corev1.Pod)) error {
	ip := lab.APIAddress.String()
	listener, err := net.Listen("tcp", net.JoinHostPort(ip, "0"))
	if err != nil {
		return err
	}
	server := &http.Server{Handler: proxy}
	go func() { _ = server.Serve(listener) }()
	w.Cleanup(func() { _ = server.Close() })

	probe := &corev1.HTTPGetAction{Path: "/readyz", Port: intstr.FromInt(listener.Addr().(*net.TCPAddr).Port)}
	pod := &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Name: name, Labels: map[string]string{"k8s-app": "kube-proxy"}},
		Spec: corev1.PodSpec{NodeName: w.name + "-" + node, HostNetwork: true, Containers: []corev1.Container{
			{Name: "sidecar", Image: "sidecar:v0"},
			{Name: "kube-proxy", Image: "registry.example:5000/proxy:v1.34.3",
				ReadinessProbe: &corev1.Probe{ProbeHandler: corev1.ProbeHandler{HTTPGet: probe}}},
		}},
		Status: corev1.PodStatus{Phase: corev1.PodRunning, PodIPs: []corev1.PodIP{{IP: ip}},
			ContainerStatuses: []corev1.ContainerStatus{
				{
					Name: "kube-proxy", Ready: true,
					State: corev1.ContainerState{Running: &corev1.ContainerStateRunning{}},
				},
			}},
	}
	for _, edit := range edits {
		edit(pod)
	}
	pods := api.Client.CoreV1().Pods(w.name)
	created, err := pods.Create(w.Context(), pod, metav1.CreateOptions{})
	if err != nil {
		return err
	}
	created.Status = pod.Status
	_, err = pods.UpdateStatus(w.Context(), created, metav1.UpdateOptions{})
	return err
}

// service makes the Service "web", with a slice of one endpoint for each name.
// It returns it with the versions of a node that has just heard of all that.
func (w *world) service(edit func(*corev1.Service), slices ...string) (*corev1.Service, report.Versions) {
	w.Helper()
	service := &corev1.Service{
		ObjectMeta: w.meta("web"), Spec: corev1.ServiceSpec{Ports: []corev1.ServicePort{{Port: 80}}},
	}
	if edit != nil {
		edit(service)
	}
	service, err := api.Client.CoreV1().Services(w.name).Create(w.Context(), service, metav1.CreateOptions{})
	w.must(err)
	version := report.ParseVersion(service.ResourceVersion)
	versions := report.Versions{Services: version, EndpointSlices: version}
	for _, name := range slices {
		versions.EndpointSlices = w.slice(name, "web")
	}
	return service, versions
}

func (w *world) slice(name, service string) (version uint64) {
	w.Helper()
	slice, err := api.Client.DiscoveryV1().EndpointSlices(w.name).Create(w.Context(), &discoveryv1.EndpointSlice{
		ObjectMeta:  metav1.ObjectMeta{Name: name, Labels: map[string]string{discoveryv1.LabelServiceName: service}},
		AddressType: discoveryv1.AddressTypeIPv4,
		Endpoints:   []discoveryv1.Endpoint{{Addresses: []string{"10.244.0.2"}}},
	}, metav1.CreateOptions{})
	w.must(err)
	return report.ParseVersion(slice.ResourceVersion)
}

// now returns the versions of a node that has just had its bookmarks.
func (w *world) now() report.Versions {
	w.Helper()
	list, err := api.Client.CoreV1().ConfigMaps(w.name).List(w.Context(), metav1.ListOptions{})
	w.must(err)
	version := report.ParseVersion(list.ResourceVersion)
	return report.Versions{Services: version, EndpointSlices: version}
}

// outcome is what a run of the plugin printed, with runs of spaces made one.
type outcome struct {
	code int
	text string
}

// run runs the plugin as the administrator. "@" stands for the world's name.
func (w *world) run(line string) outcome { return w.runWith(line, "-n", w.name) }

// runWith is run with other connection flags than the world's namespace.
func (w *world) runWith(line string, flags ...string) outcome {
	var out, errs bytes.Buffer
	root := newRootCommand()
	root.SetIn(strings.NewReader(""))
	root.SetOut(&out)
	root.SetErr(&errs)
	args := strings.Fields(strings.ReplaceAll(line, "@", w.name))
	root.SetArgs(slices.Concat([]string{args[0], "--kubeconfig=" + api.AdminKubeconfig}, flags, args[1:]))
	code := cli.Execute(w.Context(), root)
	var text strings.Builder
	for line := range strings.Lines(strings.ReplaceAll(out.String()+errs.String(), w.name, "@")) {
		fmt.Fprintln(&text, strings.Join(strings.Fields(line), " "))
	}
	return outcome{code, text.String()}
}

func (r outcome) is(code int, phrases ...string) error {
	for _, phrase := range phrases {
		if !strings.Contains(r.text, phrase) {
			return fmt.Errorf("no %q, and exit status %d, in:\n%s", phrase, r.code, r.text)
		}
	}
	if r.code != code {
		return fmt.Errorf("exit status %d, want %d:\n%s", r.code, code, r.text)
	}
	return nil
}

// untilTimeUp is for a command that runs into a timeout, which "%s" stands for.
// A busy machine may need a longer one to get every answer. Success is a failure.
func (w *world) untilTimeUp(line string, phrases ...string) {
	w.Helper()
	for timeout := time.Second; ; timeout *= 2 {
		got := w.run(fmt.Sprintf(line, timeout))
		if err := got.is(1, phrases...); err == nil || got.code == 0 || timeout > patience/4 {
			w.must(err)
			return
		}
	}
}
