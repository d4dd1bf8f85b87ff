package chaos

import (
	"context"
	"encoding/json"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"

	"github.com/sluice/sluice/test/lab"
)

// persist repeats a request through the API server's restarts. An answer that
// rejects the request itself is final.
func persist(ctx context.Context, request func() error) error {
	var final error
	err := lab.Eventually(ctx, patience, func() error {
		err := request()
		if (apierrors.IsInvalid(err) || apierrors.IsBadRequest(err)) && !lab.IsWarmingUp(err) {
			final, err = err, nil
		}
		return err
	})
	if err != nil {
		return err
	}
	return final
}

type object interface {
	runtime.Object
	metav1.Object
}

// apply creates or replaces an object, and fills it with the server's answer.
// Unlike a create, it can be repeated when the answer was lost.
func apply(ctx context.Context, client rest.Interface, resource string, o object, subresource ...string) error {
	body, err := json.Marshal(o)
	if err != nil {
		return err
	}
	return persist(ctx, func() error {
		return client.Patch(types.ApplyPatchType).Namespace(o.GetNamespace()).Resource(resource).Name(o.GetName()).
			SubResource(subresource...).Param("fieldManager", "chaos").Param("force", "true").Body(body).Do(ctx).Into(o)
	})
}

func remove(ctx context.Context, client rest.Interface, resource, name string) error {
	return persist(ctx, func() error {
		err := client.Delete().Namespace(metav1.NamespaceDefault).Resource(resource).Name(name).Do(ctx).Error()
		if apierrors.IsNotFound(err) {
			return nil
		}
		return err
	})
}

func (w *world) applyService(ctx context.Context, service *corev1.Service) error {
	client := w.api.Client.CoreV1().RESTClient()
	status := &corev1.Service{TypeMeta: service.TypeMeta, ObjectMeta: service.ObjectMeta, Status: service.Status}
	service.Status = corev1.ServiceStatus{}
	if err := apply(ctx, client, "services", service); err != nil || len(status.Status.LoadBalancer.Ingress) == 0 {
		return err
	}
	return apply(ctx, client, "services", status, "status")
}

func (w *world) applySlice(ctx context.Context, slice *discoveryv1.EndpointSlice) error {
	return apply(ctx, w.api.Client.DiscoveryV1().RESTClient(), "endpointslices", slice)
}

func (w *world) removeService(ctx context.Context, name string) error {
	return remove(ctx, w.api.Client.CoreV1().RESTClient(), "services", name)
}

func (w *world) removeSlice(ctx context.Context, name string) error {
	return remove(ctx, w.api.Client.DiscoveryV1().RESTClient(), "endpointslices", name)
}
