package api

import (
	"errors"
	"io"
	"maps"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/test/lab"
)

// tap sits between a Source and the real server.
type tap struct {
	next   http.RoundTripper
	cut    atomic.Bool
	mu     sync.Mutex
	bodies strings.Builder
	types  map[string]bool
}

func (p *tap) RoundTrip(req *http.Request) (*http.Response, error) {
	if p.cut.Load() {
		return nil, errors.New("cut off")
	}
	resp, err := p.next.RoundTrip(req)
	if err == nil && resp.StatusCode == http.StatusOK {
		p.mu.Lock()
		defer p.mu.Unlock()
		mediaType, _, _ := strings.Cut(resp.Header.Get("Content-Type"), ";")
		p.types[mediaType] = true
		resp.Body = teeCloser{io.TeeReader(resp.Body, p), resp.Body}
	}
	return resp, err
}

type teeCloser struct {
	io.Reader
	io.Closer
}

func (p *tap) Write(data []byte) (int, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.bodies.Write(data)
}

func tapped(cp *lab.ControlPlane, contentType string) (*rest.Config, *tap) {
	config := must(clientcmd.BuildConfigFromFlags("", cp.ProxyKubeconfig))
	config.ContentType, config.Proxy = contentType, cp.Config.Proxy
	p := &tap{types: map[string]bool{}}
	config.Wrap(func(next http.RoundTripper) http.RoundTripper { p.next = next; return p })
	return config, p
}

func TestRealServer(t *testing.T) {
	ctx := t.Context()
	cp := must(lab.StartControlPlane(ctx, lab.ControlPlaneOptions{}))
	t.Cleanup(cp.Close)
	services, slices, nodes := cp.Client.CoreV1().Services("default"), cp.Client.DiscoveryV1().
		EndpointSlices("default"), cp.Client.CoreV1().Nodes()
	create := func(name, address string, edit func(*corev1.Service)) {
		service := lab.Service("default", name, corev1.ServiceTypeClusterIP, corev1.ProtocolTCP)
		edit(service)
		slice := lab.Slice(must(services.Create(ctx, service, metav1.CreateOptions{})), "IPv4",
			discoveryv1.Endpoint{Addresses: []string{address}})
		maps.Copy(slice.Labels, service.Labels)
		if service.Spec.ClusterIP == corev1.ClusterIPNone {
			slice.Labels[corev1.IsHeadlessService] = ""
		}
		must(slices.Create(ctx, slice, metav1.CreateOptions{}))
	}
	addNode := func(name, zone string) {
		meta := metav1.ObjectMeta{Name: name, Labels: map[string]string{corev1.LabelTopologyZone: zone}}
		must(nodes.Create(ctx, &corev1.Node{ObjectMeta: meta}, metav1.CreateOptions{}))
	}
	plain := func(*corev1.Service) {}
	create("web", "10.1.0.1", plain)
	create("unwanted-headless", "10.1.0.2", func(s *corev1.Service) { s.Spec.ClusterIP = corev1.ClusterIPNone })
	foreign := lab.Service("default", "unwanted-foreign", corev1.ServiceTypeClusterIP, corev1.ProtocolTCP)
	foreign.Labels = map[string]string{model.LabelProxyName: "other"}
	must(services.Create(ctx, foreign, metav1.CreateOptions{}))
	addNode("unwanted-node", "b")

	followers, taps := map[string]*follower{}, map[string]*tap{}
	for _, contentType := range []string{runtime.ContentTypeProtobuf, runtime.ContentTypeJSON} {
		var config *rest.Config
		config, taps[contentType] = tapped(cp, contentType)
		followers[contentType] = follow(t, config, quickTiming)
	}
	step := func(name, want string) {
		t.Log(name)
		for _, f := range followers {
			f.await(t, want)
		}
	}
	step("the first lists, without our Node", "web+10.1.0.1")

	addNode("ours", "a")
	create("held", "10.1.0.4", func(s *corev1.Service) { s.Finalizers = []string{"example.com/hold"} })
	step("additions", "held+10.1.0.4 web+10.1.0.1 zone=a")

	check(t, services.Delete(ctx, "held", metav1.DeleteOptions{}))
	create("later", "10.1.0.5", plain)
	step("a finalizer keeps a deleted Service", "held+10.1.0.4 later+10.1.0.5 web+10.1.0.1 zone=a")

	must(services.Patch(ctx, "held", types.MergePatchType, []byte(`{"metadata":{"finalizers":null}}`),
		metav1.PatchOptions{}))
	check(t, slices.Delete(ctx, "later-ipv4", metav1.DeleteOptions{}))
	step("the last finalizer goes, and a slice", "later web+10.1.0.1 zone=a")

	for _, p := range taps {
		p.cut.Store(true)
	}
	cp.APIServer.Kill()
	check(t, cp.StartAPIServer(ctx))
	check(t, services.Delete(ctx, "later", metav1.DeleteOptions{}))
	check(t, slices.Delete(ctx, "web-ipv4", metav1.DeleteOptions{}))
	check(t, nodes.Delete(ctx, "ours", metav1.DeleteOptions{}))
	step("an outage changes nothing", "later web+10.1.0.1 zone=a")
	for contentType, f := range followers {
		if f.Status().Error == "" {
			t.Errorf("%s: the status shows no error during the outage", contentType)
		}
		taps[contentType].cut.Store(false)
	}
	step("deletes in the gap", "web")

	for contentType, p := range taps {
		p.mu.Lock()
		if len(p.types) != 1 || !p.types[contentType] {
			t.Errorf("asked for %s, got %v", contentType, p.types)
		}
		if sent := p.bodies.String(); strings.Contains(sent, "unwanted") || !strings.Contains(sent, "web-ipv4") {
			t.Errorf("%s: the server should send our objects and no others, but sent %q", contentType, sent)
		}
		p.mu.Unlock()
	}
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
