package daemon

import (
	"context"
	"net"
	"net/http"
	"net/http/httputil"
	"net/netip"
	"net/url"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"

	"github.com/sluice/sluice/internal/ask/result"
	"github.com/sluice/sluice/internal/host/divert"
	"github.com/sluice/sluice/internal/httpserver"
	"github.com/sluice/sluice/pkg/report"
)

// standBy answers the kubelet's /readyz while kube-proxy still has the health port, until stop is called.
//
// Under maxSurge, kube-proxy is told to leave only once the new pod is ready. But that pod's
// probe would reach kube-proxy, which has no /readyz, and each would wait for the other for ever.
// Another Sluice needs no such help, as it answers the probe itself.
func (d *Daemon) standBy(ctx context.Context, health *endpoint) (stop func()) {
	ctx, stop = context.WithCancel(ctx)
	d.spawn(ctx, func(ctx context.Context) {
		address, err := netip.ParseAddrPort(health.address)
		due := func(context.Context) (bool, error) { return canSucceedKubeProxy(d.status()), nil }
		if err != nil || wait.PollUntilContextCancel(ctx, 250*time.Millisecond, true, due) != nil {
			return
		}
		listener, err := divert.Listen(address.Port())
		if err != nil {
			klog.FromContext(ctx).Info("Cannot answer /readyz in kube-proxy's place, so this pod is not ready "+
				"until that has left", "reason", err)
			return
		}
		server := httpserver.NewPool().NewServer(d.standByHandler(address, health.handler))
		context.AfterFunc(ctx, func() { _ = server.Close() })
		_ = server.Serve(listener) // However it ends, it closes the listener and so gives the port back.
	})
	return stop
}

// canSucceedKubeProxy reports whether Sluice has reached the API server, and lacks only kube-proxy's leaving.
func canSucceedKubeProxy(s report.Status) bool {
	return s.OtherProxy != nil && s.OtherProxy.Waiting && s.OtherProxy.Name == result.ProxyUpstream &&
		!s.Source.LastContact.IsZero() && s.Source.Error == "" && !s.NodeMissing
}

// standByHandler passes every other request on to kube-proxy. Once that has left, own answers.
func (d *Daemon) standByHandler(address netip.AddrPort, own http.Handler) http.Handler {
	kubeProxy := httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: address.String()})
	kubeProxy.Transport = &http.Transport{
		DisableKeepAlives: true,
		DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
			return divert.DialPast(ctx, address)
		},
	}
	kubeProxy.ErrorHandler = func(w http.ResponseWriter, r *http.Request, _ error) { own.ServeHTTP(w, r) }
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/readyz" && strings.HasPrefix(r.UserAgent(), "kube-probe/") &&
			canSucceedKubeProxy(d.status()) {
			w.WriteHeader(http.StatusOK)
			return
		}
		kubeProxy.ServeHTTP(w, r)
	})
}
