package lab

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httputil"
	"net/url"
	"os"
	"path"
	"sync"
	"time"

	"k8s.io/client-go/rest"
)

// View is a front for the API server that shows the Services and EndpointSlices
// of one namespace as if they were all, so that clusters can share a control
// plane undisturbed. Requests keep their credentials, so RBAC applies.
type View struct {
	// Kubeconfig is a file for the user system:kube-proxy.
	Kubeconfig string

	namespace string
	server    *http.Server
	forward   *httputil.ReverseProxy

	mu   sync.Mutex
	open context.Context
	cut  context.CancelFunc
	// listed has the clients and collections that were listed since the last cut.
	listed map[string]bool
	conns  map[net.Conn]bool // that are open
}

// NewView starts a view of one namespace.
func (cp *ControlPlane) NewView(namespace string) (*View, error) {
	target, err := url.Parse(cp.Config.Host)
	if err != nil {
		return nil, err
	}
	transport, err := rest.TransportFor(rest.AnonymousClientConfig(cp.Config))
	if err != nil {
		return nil, err
	}
	listener, err := net.Listen("tcp", APIAddress.String()+":0")
	if err != nil {
		return nil, err
	}
	quiet := log.New(io.Discard, "", 0) // Proxies get killed and watches cut on purpose.
	v := &View{
		Kubeconfig: cp.path(fmt.Sprintf("view-%s.kubeconfig", namespace)),
		namespace:  namespace,
		forward:    httputil.NewSingleHostReverseProxy(target),
	}
	v.forward.Transport, v.forward.ErrorLog = transport, quiet
	v.server = &http.Server{Handler: http.HandlerFunc(v.serve), ReadHeaderTimeout: time.Minute, ErrorLog: quiet}
	v.conns, v.server.ConnState = map[net.Conn]bool{}, v.track
	v.Resume()
	if err := cp.writeKubeconfig(v.Kubeconfig, "https://"+listener.Addr().String(), cp.proxyToken); err != nil {
		return nil, errors.Join(err, listener.Close())
	}
	go func() { _ = v.server.ServeTLS(listener, cp.path("tls.crt"), cp.path("tls.key")) }() // It ends with Close.
	return v, nil
}

// Close ends the view.
func (v *View) Close() {
	_ = errors.Join(v.server.Close(), os.Remove(v.Kubeconfig)) // Nothing depends on either.
}

// Cut ends all watches, and fails every request until Resume.
func (v *View) Cut() {
	v.mu.Lock()
	defer v.mu.Unlock()
	v.cut()
}

// Disconnect closes every connection, as a server does that restarts.
func (v *View) Disconnect() {
	v.mu.Lock()
	defer v.mu.Unlock()
	for conn := range v.conns {
		_ = conn.Close() // The client may have been first.
	}
}

func (v *View) track(conn net.Conn, state http.ConnState) {
	v.mu.Lock()
	defer v.mu.Unlock()
	v.conns[conn] = true
	if state == http.StateClosed {
		delete(v.conns, conn)
	}
}

// Resume serves again, as a server would whose history was compacted meanwhile:
// clients must list anew, and never see the events of the gap.
func (v *View) Resume() {
	v.mu.Lock()
	defer v.mu.Unlock()
	v.open, v.cut = context.WithCancel(context.Background())
	v.listed = map[string]bool{}
}

func (v *View) serve(w http.ResponseWriter, r *http.Request) {
	open, status := v.admit(r)
	if status != http.StatusOK {
		http.Error(w, http.StatusText(status), status)
		return
	}
	ctx, cancel := context.WithCancel(r.Context())
	defer cancel()
	defer context.AfterFunc(open, cancel)()
	r = r.Clone(ctx)
	if r.URL.Path == "/api/v1/services" || r.URL.Path == "/apis/discovery.k8s.io/v1/endpointslices" {
		group, resource := path.Split(r.URL.Path)
		r.URL.Path = path.Join(group, "namespaces", v.namespace, resource)
	}
	v.forward.ServeHTTP(w, r)
}

func (v *View) admit(r *http.Request) (context.Context, int) {
	v.mu.Lock()
	defer v.mu.Unlock()
	if v.open.Err() != nil {
		return nil, http.StatusServiceUnavailable
	}
	client, _, _ := net.SplitHostPort(r.RemoteAddr)
	key, query := client+r.URL.Path, r.URL.Query()
	if resumes := query.Get("watch") == "true" && query.Get("sendInitialEvents") != "true"; !resumes {
		v.listed[key] = true
	}
	if !v.listed[key] {
		return nil, http.StatusGone
	}
	return v.open, http.StatusOK
}
