package lab

import (
	"context"
	"fmt"
	"net/netip"
	"slices"

	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
)

// StartSecondAPIServer starts another API server on the same etcd, with the same certificate. It
// does not list itself as an endpoint of the Service "kubernetes". The caller must kill it.
func (cp *ControlPlane) StartSecondAPIServer(ctx context.Context) (*Process, netip.AddrPort, error) {
	second := *cp
	second.port += 3
	second.options.APIServerFlags = append(slices.Clone(cp.options.APIServerFlags), "--endpoint-reconciler-type=none")
	address := netip.AddrPortFrom(APIAddress, uint16(second.port))
	config := rest.CopyConfig(cp.Config)
	config.Host = fmt.Sprint("https://", address)
	client, err := kubernetes.NewForConfig(config)
	if err != nil {
		return nil, address, err
	}
	second.Client = client
	err = second.StartAPIServer(ctx)
	if err != nil && second.APIServer != nil {
		second.APIServer.Kill()
	}
	return second.APIServer, address, err
}
