package fleet

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/sluice/sluice/internal/ask/result"
)

// maxAnswer is far above any answer of a proxy.
const maxAnswer = 64 << 10

// answer is what a node's health port says.
type answer struct {
	proxy string
	// publishes is false for a proxy without /progress. Then only Healthy and
	// Synced are known.
	publishes bool
	result.Progress
}

// ask waits for a slot, and asks the proxy in a pod. With a Service's UID it
// also learns whether that Service is in quarantine.
func (c *Client) ask(ctx context.Context, pod Pod, service types.UID) (answer, error) {
	if err := c.slots.Acquire(ctx, 1); err != nil {
		return answer{}, err
	}
	defer c.slots.Release(1)
	bounded, cancel := context.WithTimeout(ctx, c.options.NodeTimeout)
	defer cancel()
	a, err := c.identify(bounded, pod, service)
	if err != nil && ctx.Err() == nil && bounded.Err() != nil {
		err = fmt.Errorf("no answer in %s", c.options.NodeTimeout)
	}
	return a, err
}

// identify tells the proxies apart by the routes that they have: an image's
// name proves nothing, as Sluice also runs under kube-proxy's.
func (c *Client) identify(ctx context.Context, pod Pod, service types.UID) (answer, error) {
	parameters := url.Values{}
	if service != "" {
		parameters.Set("uid", string(service))
	}
	switch code, body, err := c.get(ctx, pod, "progress", parameters); {
	case err != nil:
		return answer{}, err
	case code != http.StatusNotFound:
		a := answer{proxy: result.ProxySluice, publishes: true}
		if json.Unmarshal(body, &a.Progress) != nil || a.Version == "" {
			return answer{}, fmt.Errorf("port %d answers with HTTP %d, and not as a proxy does", pod.port, code)
		}
		return a, nil
	}
	// /healthz comes last, because it also fails on a node that is being drained.
	for _, route := range []struct{ path, proxy string }{
		{"readyz", result.ProxySluice}, {"livez", result.ProxyUpstream}, {"healthz", result.ProxyUpstream},
	} {
		code, _, err := c.get(ctx, pod, route.path, nil)
		if err != nil {
			return answer{}, err
		}
		if code != http.StatusNotFound {
			return answer{
				proxy: route.proxy, Progress: result.Progress{Healthy: code == http.StatusOK, Synced: true},
			}, nil
		}
	}
	return answer{}, fmt.Errorf("port %d is no proxy's health port", pod.port)
}

// get returns the node's answer, whatever its code. What the API server says in
// the node's place, such as that the pod is gone, is an error.
func (c *Client) get(
	ctx context.Context, pod Pod, path string, parameters url.Values,
) (code int, body []byte, err error) {
	target := c.pod(http.MethodGet, pod.Namespace, fmt.Sprint(pod.Name, ":", pod.port)).SubResource("proxy").
		Suffix(path).URL()
	target.RawQuery = parameters.Encode()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, target.String(), nil)
	if err != nil {
		return 0, nil, err
	}
	// Not the client's Do: credentials must not follow a node's redirect.
	response, err := c.api.Client.Transport.RoundTrip(request)
	if err != nil {
		return 0, nil, err
	}
	defer response.Body.Close()
	body, err = io.ReadAll(io.LimitReader(response.Body, maxAnswer))
	if err != nil {
		return 0, nil, err
	}
	var status metav1.Status
	code = response.StatusCode
	switch {
	case code != http.StatusOK && json.Unmarshal(body, &status) == nil && status.Kind == "Status":
		return 0, nil, &apierrors.StatusError{ErrStatus: status}
	case code != http.StatusOK && code != http.StatusNotFound && code != http.StatusServiceUnavailable:
		return 0, nil, errors.New("the answer is HTTP " + response.Status)
	}
	return code, body, nil
}

// denied returns an error if err is about the operator's rights, and so would
// be the same for every node.
func denied(err error) error {
	if apierrors.IsForbidden(err) || apierrors.IsUnauthorized(err) {
		return fmt.Errorf("%w for a node's progress: %w", ErrCluster, err)
	}
	return nil
}

// runsUpstream reports whether the pod's node answers as kube-proxy does.
func (c *Client) runsUpstream(ctx context.Context, pod Pod) bool {
	a, err := c.ask(ctx, pod, "")
	return err == nil && a.proxy == result.ProxyUpstream
}
