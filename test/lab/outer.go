package lab

import (
	"context"
	"errors"
	"io"
	"net"
	"net/url"
	"os"
	"path/filepath"

	"github.com/vishvananda/netns"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
)

// OuterControlPlaneEnv is set in a qemu guest (test/kernels/boot), which is too
// slow for an API server. It names a folder with the credentials of one outside.
// StartControlPlane then returns that one, with no Etcd or APIServer to stop.
const OuterControlPlaneEnv = "SLUICE_TEST_CONTROL_PLANE"

// attach makes the control plane outside the guest answer at APIAddress.
func (cp *ControlPlane) attach(ctx context.Context, credentials string) error {
	for _, name := range []string{"tls.crt", "tls.key", "admin.kubeconfig", "proxy.kubeconfig"} {
		if err := os.Symlink(filepath.Join(credentials, name), cp.path(name)); err != nil {
			return err
		}
	}
	cp.ProxyKubeconfig, cp.AdminKubeconfig = cp.path("proxy.kubeconfig"), cp.path("admin.kubeconfig")
	proxy, err := clientcmd.BuildConfigFromFlags("", cp.ProxyKubeconfig)
	if err != nil {
		return err
	}
	cp.proxyToken = proxy.BearerToken
	cp.Config, err = clientcmd.BuildConfigFromFlags("", cp.AdminKubeconfig)
	if err != nil {
		return err
	}
	cp.Config.QPS, cp.Config.WarningHandler = -1, rest.NoWarnings{}
	cp.Client, err = kubernetes.NewForConfig(cp.Config)
	if err != nil {
		return err
	}
	server, err := url.Parse(cp.Config.Host)
	if err != nil {
		return err
	}
	if err := relayOutward(server.Host); err != nil {
		return err
	}
	return cp.Client.Discovery().RESTClient().Get().AbsPath("/readyz").Do(ctx).Error()
}

// relayOutward passes connections to an address on to the same address as the
// guest's first process sees it, for as long as the program runs.
func relayOutward(address string) error {
	handle, err := netns.GetFromPid(1)
	if err != nil {
		return err
	}
	listener, err := net.Listen("tcp", address)
	if err != nil {
		return errors.Join(err, handle.Close())
	}
	first := &Namespace{Name: "guest", handle: handle}
	go func() {
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			go first.relay(client, address)
		}
	}()
	return nil
}

// relay ends the client's connection on any error, which is how it learns of it.
func (ns *Namespace) relay(client net.Conn, address string) {
	defer client.Close()
	var server net.Conn
	err := ns.Do(func() (err error) {
		server, err = net.Dial("tcp", address)
		return err
	})
	if err != nil {
		return
	}
	go func() {
		defer server.Close()
		_, _ = io.Copy(server, client)
	}()
	_, _ = io.Copy(client, server)
}
