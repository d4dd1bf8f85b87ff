package lab

import (
	"context"
	"strconv"
	"strings"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/rest"
)

// IsWarmingUp recognises the error of an API server that is ready, but has not yet
// read its ranges of cluster IPs.
func IsWarmingUp(err error) bool {
	return err != nil && strings.Contains(err.Error(), "does not match the current range")
}

// AwaitCaches waits until the API server's caches have every Service and slice of a namespace
// as it is now. A proxy's first list comes from those, and they can lag behind a write. It does
// not wait for deletions.
func (cp *ControlPlane) AwaitCaches(ctx context.Context, namespace string) error {
	for resource, client := range map[string]rest.Interface{
		"services": cp.Client.CoreV1().RESTClient(), "endpointslices": cp.Client.DiscoveryV1().RESTClient(),
	} {
		list, err := client.Get().Namespace(namespace).Resource(resource).Do(ctx).Get()
		if err != nil {
			return err
		}
		var newest uint64
		err = meta.EachListItem(list, func(item runtime.Object) error {
			version, err := strconv.ParseUint(item.(metav1.Object).GetResourceVersion(), 10, 64)
			newest = max(newest, version)
			return err
		})
		if err != nil {
			return err
		}
		// The cache holds this request until it has come that far.
		cached := client.Get().Namespace(namespace).Resource(resource).
			Param("resourceVersion", strconv.FormatUint(newest, 10))
		if err := cached.Do(ctx).Error(); err != nil {
			return err
		}
	}
	return nil
}
