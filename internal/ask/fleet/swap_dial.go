package fleet

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/sluice/sluice/internal/ask/text"
	"github.com/sluice/sluice/internal/budget"
	"github.com/sluice/sluice/internal/source/kubeapi"
)

const (
	// maxDials bounds the frontends that are dialled from one node.
	maxDials = 2000
	// A frontend must answer dialsBefore times in a row under kube-proxy, and once in dialsAfter
	// under Sluice. So one with a dead endpoint seldom gets Sluice blamed.
	dialsBefore, dialsAfter = 3, 5
)

// frontend is a TCP address of a Service.
type frontend struct {
	service types.NamespacedName
	address netip.AddrPort
}

// dialler is a visitor that connects to Services, and those that answered it under kube-proxy.
type dialler struct {
	pod      Pod
	place    string
	answered []frontend
}

// servicesToDial lists the cluster's own Services first, and the others in an order that
// differs for each batch, so that a large cluster's are all dialled from some node.
func (s *swap) servicesToDial(ctx context.Context) ([]*corev1.Service, error) {
	var first, others []*corev1.Service
	_, err := list(ctx, s.Client, kubeapi.Query{Resource: "services"}, func(service *corev1.Service) {
		switch {
		case whyNoRules(service) != "":
		case service.Namespace == metav1.NamespaceSystem, service.Name == "kubernetes":
			first = append(first, service)
		default:
			others = append(others, service)
		}
	})
	rand.Shuffle(len(others), func(i, j int) { others[i], others[j] = others[j], others[i] })
	return append(first, others...), err
}

// frontendsOn returns ClusterIPs and the node's NodePorts. Other addresses may lead out of the cluster.
func frontendsOn(n *node, services []*corev1.Service) (frontends []frontend) {
	for _, service := range services {
		add := func(ips []string, port int32) {
			for _, ip := range ips {
				if address, err := netip.ParseAddr(ip); err == nil && port != 0 && len(frontends) < maxDials {
					name := types.NamespacedName{Namespace: service.Namespace, Name: service.Name}
					frontends = append(frontends, frontend{name, netip.AddrPortFrom(address, uint16(port))})
				}
			}
		}
		for _, port := range service.Spec.Ports {
			if port.Protocol == corev1.ProtocolTCP {
				add(service.Spec.ClusterIPs, port.Port)
				add(n.addresses, port.NodePort)
			}
		}
	}
	return frontends
}

// dial splits frontends into those that answer count times in a row, and the others.
func (s *swap) dial(ctx context.Context, from Pod, frontends []frontend, count int) (good, bad []frontend, _ error) {
	if len(frontends) == 0 {
		return nil, nil, nil
	}
	var input strings.Builder
	for _, f := range frontends {
		fmt.Fprintln(&input, f.address)
	}
	answered, err := query[[]netip.AddrPort](ctx, s.Client, from, input.String(),
		"dial", fmt.Sprint("--count=", count))
	if err != nil {
		return nil, nil, fmt.Errorf("dial the Services: %w", err)
	}
	for _, f := range frontends {
		if slices.Contains(answered, f.address) {
			good = append(good, f)
		} else {
			bad = append(bad, f)
		}
	}
	return good, bad, nil
}

func (s *swap) dialBefore(ctx context.Context, d *dialler, frontends []frontend) (err error) {
	d.answered, _, err = s.dial(ctx, d.pod, frontends, dialsBefore)
	return err
}

// dialAfter fails if a frontend no longer answers, though its Service still has it and an endpoint.
func (s *swap) dialAfter(ctx context.Context, nodeName string, d dialler) (err error) {
	silent := d.answered
	for try := 0; try < dialsAfter && len(silent) > 0; try++ {
		budget.Sleep(ctx, time.Duration(try)*swapPace)
		_, silent, err = s.dial(ctx, d.pod, silent, 1)
		if err != nil {
			return fmt.Errorf("%s: %w", nodeName, err)
		}
	}
	const enough = 8
	var broken []string
	for _, f := range silent {
		t, err := s.newTarget(ctx, f.service)
		if err != nil {
			return err
		}
		if t.readyEndpoints > 0 && slices.ContainsFunc(t.service.Spec.Ports, func(p corev1.ServicePort) bool {
			return slices.Contains([]int32{p.Port, p.NodePort}, int32(f.address.Port()))
		}) {
			broken = append(broken, fmt.Sprintf("%s (%s)", f.service, f.address))
		}
		if len(broken) == enough {
			break
		}
	}
	if len(broken) > 0 {
		return fmt.Errorf("%s: %d of %s that answered %s under kube-proxy no longer do, such as %s", nodeName,
			len(silent), text.Count(len(d.answered), "frontend"), d.place, strings.Join(broken, ", "))
	}
	return ctx.Err()
}
