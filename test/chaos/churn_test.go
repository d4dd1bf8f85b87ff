package chaos

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/sluice/sluice/test/lab"
)

const (
	churnedServices = 40
	// addressPool is small, so that churned Services are neighbours of untouched
	// ones and keep reshaping the rules that lead to them.
	addressPool = 2048
)

// clusterIPs returns a number's addresses. Even numbers are for churned
// Services, odd ones for untouched ones, addressPool for the mark, and those
// above for short-lived ones.
func clusterIPs(number int) []string {
	number += 256
	v4, v6 := netip.MustParseAddr("10.96.0.0").As4(), netip.MustParseAddr("fd00:10:96::").As16()
	for i := range 3 {
		v4[3-i] += byte(number >> (8 * i))
		v6[15-i] += byte(number >> (8 * i))
	}
	return []string{netip.AddrFrom4(v4).String(), netip.AddrFrom16(v6).String()}
}

// churner changes random Services and slices, one request at a time.
type churner struct {
	*world
	random *rand.Rand
	// free lists unused address numbers, and live the Services that exist.
	free []int
	live map[string]liveService
}

type liveService struct {
	*corev1.Service
	number int
}

func (w *world) churn(ctx context.Context, stop <-chan struct{}) error {
	c := &churner{world: w, random: newRandom("churn"), live: map[string]liveService{}}
	for _, i := range c.random.Perm(addressPool / 2) {
		c.free = append(c.free, 2*i)
	}
	for steps := 0; ; steps++ {
		select {
		case <-stop:
			w.t.Logf("%d changes to Services and slices", steps)
			return nil
		default:
		}
		if err := c.step(ctx, fmt.Sprint("churn-", c.random.IntN(churnedServices))); err != nil {
			return fmt.Errorf("churn: %w", err)
		}
		if err := pause(ctx, c.random, 30*time.Millisecond); err != nil {
			return err
		}
	}
}

func (c *churner) step(ctx context.Context, name string) error {
	service, exists := c.live[name]
	switch roll := c.random.IntN(100); {
	case !exists || roll < 15:
		return c.setService(ctx, name)
	case roll < 22: // Its slices stay, for a later Service of that name to ignore.
		delete(c.live, name)
		c.free = append(c.free, service.number)
		return c.removeService(ctx, name)
	case roll < 30:
		return c.removeSlice(ctx, c.randomSlice(service.Service).Name)
	}
	return c.applySlice(ctx, c.randomSlice(service.Service))
}

func (c *churner) setService(ctx context.Context, name string) error {
	service, exists := c.live[name]
	if !exists {
		service.number, c.free = c.free[0], c.free[1:]
	}
	service.Service = c.randomService(name)
	service.Spec.ClusterIPs = clusterIPs(service.number)
	service.Spec.ClusterIP = service.Spec.ClusterIPs[0]
	c.live[name] = service
	err := c.applyService(ctx, service.Service)
	// An API server that is killed in a create keeps the address for minutes.
	if apierrors.IsInvalid(err) && strings.Contains(err.Error(), "already allocated") {
		return nil
	}
	return err
}

func (c *churner) oneIn(n int) bool { return c.random.IntN(n) == 0 }

func (c *churner) randomService(name string) *corev1.Service {
	kind := pick(c.random, corev1.ServiceTypeClusterIP, corev1.ServiceTypeNodePort, corev1.ServiceTypeLoadBalancer)
	protocols := pick(c.random, []corev1.Protocol{lab.TCP}, []corev1.Protocol{lab.UDP},
		[]corev1.Protocol{lab.TCP, lab.UDP})
	service := lab.Service(metav1.NamespaceDefault, name, kind, protocols...)
	spec := &service.Spec
	spec.SessionAffinity = pick(c.random, corev1.ServiceAffinityNone, corev1.ServiceAffinityNone,
		corev1.ServiceAffinityClientIP)
	spec.InternalTrafficPolicy = new(pick(c.random, corev1.ServiceInternalTrafficPolicyCluster,
		corev1.ServiceInternalTrafficPolicyLocal))
	if kind != corev1.ServiceTypeClusterIP {
		spec.ExternalTrafficPolicy = pick(c.random, corev1.ServiceExternalTrafficPolicyCluster,
			corev1.ServiceExternalTrafficPolicyLocal)
	}
	if c.oneIn(4) { // From so few that Services compete for them.
		spec.ExternalIPs = []string{
			fmt.Sprint("203.0.113.", 1+c.random.IntN(3)), fmt.Sprint("2001:db8:e::", 1+c.random.IntN(3)),
		}
	}
	if kind == corev1.ServiceTypeLoadBalancer {
		service.Status.LoadBalancer.Ingress = []corev1.LoadBalancerIngress{{IP: fmt.Sprint("203.0.113.",
			1+c.random.IntN(30))}}
		if c.oneIn(3) {
			spec.LoadBalancerSourceRanges = []string{"192.0.2.0/25"}
		}
	}
	return service
}

// randomSlice returns one of a Service's two slices for either family. They
// draw on the same few addresses, so that they overlap and change little.
func (c *churner) randomSlice(service *corev1.Service) *discoveryv1.EndpointSlice {
	family := pick(c.random, lab.Families...)
	slice := lab.Slice(service, family)
	slice.Name += pick(c.random, "-a", "-b")
	for host := range pick(c.random, 0, 2, 6, 6, 12) {
		if !c.oneIn(4) {
			slice.Endpoints = append(slice.Endpoints, c.randomEndpoint(family, host))
		}
	}
	return slice
}

func (c *churner) randomEndpoint(family lab.Family, host int) discoveryv1.Endpoint {
	n := c.nodes[host%len(c.nodes)]
	endpoint := n.server.Endpoint(family)
	address := n.server.IPs[family].AsSlice()
	address[len(address)-1] = byte(100 + host)
	endpoint.Addresses = []string{net.IP(address).String()}
	if c.oneIn(5) {
		endpoint.Conditions = discoveryv1.EndpointConditions{
			Ready: new(false), Serving: new(c.oneIn(2)), Terminating: new(c.oneIn(2)),
		}
	}
	return endpoint
}
