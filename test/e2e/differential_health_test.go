package e2e

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"syscall"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/sluice/sluice/internal/plan"
	"github.com/sluice/sluice/test/lab"
)

// bridgeOnlyInIPv4 keeps IPv4 NodePorts off the node's own address, and leaves IPv6 all of its.
const bridgeOnlyInIPv4 = "--nodeport-addresses=10.244.0.0/16,127.0.0.0/8"

// askHealthCheck returns what a load balancer is told at that address.
func (w *world) askHealthCheck(at netip.AddrPort, timeout time.Duration) string {
	w.Helper()
	err := w.outside.Do(func() error {
		conn, err := net.DialTimeout("tcp", at.String(), timeout)
		if err != nil {
			return err
		}
		return conn.Close()
	})
	switch {
	case errors.Is(err, syscall.ECONNREFUSED): // --nodeport-addresses may leave this one out.
		return refusedAnswer
	case err != nil: // A firewall may drop it.
		return lostAnswer
	}
	response, err := w.outside.Get(fmt.Sprint("http://", at))
	w.must(err)
	return fmt.Sprint(response.Status, " with the weight ", response.Header.Get("X-Load-Balancing-Endpoint-Weight"))
}

// wantedHealthCheck returns kube-proxy's answer at that address, unless a race decides it.
//
// For a family without NodePort addresses, kube-proxy 1.34 binds the wildcard of
// both. With bridgeOnlyInIPv4 the family that binds second thus gets no socket: either
// IPv6 is refused, or IPv4 is served on every address. Only the bridge's IPv4 address
// answers in both cases, so it stands in for all that the flag selects.
func (t *twins) wantedHealthCheck(d design, at netip.AddrPort, timeout time.Duration) string {
	t.Helper()
	if len(d.Families) > 1 && slices.Contains(t.flags, bridgeOnlyInIPv4) {
		if at.Addr() == t.a.IPs[lab.IPv4] {
			return refusedAnswer
		}
		at = netip.AddrPortFrom(t.a.Gateway[lab.IPv4], at.Port())
	}
	return t.upstream.askHealthCheck(at, timeout)
}

// compareHealthCheck asks both worlds, on the node's own address and on its bridge.
func (t *twins) compareHealthCheck(d design, port int32) {
	t.Helper()
	const patient = 5 * time.Second
	for _, ips := range []lab.IPs{t.a.IPs, t.a.Gateway} {
		for _, family := range d.Families {
			at := ips.Port(family, port)
			got, want := t.askHealthCheck(at, t.impatience), t.wantedHealthCheck(d, at, t.impatience)
			if got != want {
				got, want = t.askHealthCheck(at, patient), t.wantedHealthCheck(d, at, patient)
			}
			if got != want {
				t.Errorf("health check at %s:\n  want:    %s\n  Sluice:  %s\n  Service: %+v", at, want, got, d)
			}
		}
	}
}

// The Service has one family before it has both, which decides kube-proxy's race.
func TestHealthChecksCompareAlikeWhicheverFamilyBindsFirst(t *testing.T) {
	t.Parallel()
	for _, families := range [][]lab.Family{{lab.IPv4, lab.IPv6}, {lab.IPv6, lab.IPv4}} {
		t.Run(string(families[0]), func(t *testing.T) {
			t.Parallel()
			twins := newTwins(t, pairing{plan.ModeIPTables, lab.NFT}, nil)
			twins.startBoth(bridgeOnlyInIPv4)
			d := design{Type: corev1.ServiceTypeLoadBalancer, ExternalLocal: true,
				IngressMode: corev1.LoadBalancerIPModeVIP,
				Ports:       []string{"tcp"}, Endpoints: []endpointDesign{{Host: "a1", Slices: []int{0}}}}
			for _, d.Families = range [][]lab.Family{families[:1], families} {
				twins.put(0, d, false)
				twins.settle()
				twins.compareHealthCheck(d, twins.slots[0].service.Spec.HealthCheckNodePort)
			}
		})
	}
}
