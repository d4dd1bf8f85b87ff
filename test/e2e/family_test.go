package e2e

import (
	"fmt"
	"net/http"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/sluice/sluice/test/lab"
)

func singleStack(family lab.Family) edit {
	return func(s *corev1.Service) {
		s.Spec.IPFamilyPolicy = new(corev1.IPFamilyPolicySingleStack)
		s.Spec.IPFamilies = []corev1.IPFamily{corev1.IPFamily(family)}
	}
}

func TestAServiceExistsOnlyInItsOwnFamilies(t *testing.T) {
	scenario(t, func(w *world) {
		four := w.service("four", ready(w.b1), asNodePort, singleStack(lab.IPv4))
		six := w.service("six", ready(w.b2), asNodePort, singleStack(lab.IPv6))
		half := w.bareService("half")
		w.putSlice(sliceOf(half, lab.IPv6, w.a1.Endpoint))
		w.start()

		w.expect(w.client, clusterIP(four), servedBy(w.b1))
		w.expect(w.outside, nodePort(w.a, four).only(lab.IPv6), closedPort)
		w.expect(w.client, clusterIP(six), servedBy(w.b2))
		w.expect(w.outside, nodePort(w.a, six).only(lab.IPv4), closedPort)
		w.expect(w.client, clusterIP(half).only(lab.IPv4), refused)
		w.expect(w.client, clusterIP(half).only(lab.IPv6), servedBy(w.a1))
	})
}

// startWithFault starts the proxy with a fault ready, and with health checks that
// lose patience after two seconds.
func (w *world) startWithFault(family lab.Family) fault {
	w.Helper()
	fault, options := w.newFault(family), w.options("--iptables-sync-period=1s")
	options.PathFirst = fault.dir
	w.startOn(w.a, options)
	return fault
}

func TestOneFamilyFailsAlone(t *testing.T) {
	scenario(t, func(w *world) {
		web := w.service("web", ready(w.a1), asLoadBalancer, externalLocal)
		fault := w.startWithFault(lab.IPv6)

		fault.on()
		w.setEndpoints(web, w.a2.Endpoint)
		w.await(w.client, clusterIP(web).only(lab.IPv4), servedBy(w.a2))
		for _, request := range clusterIP(web).only(lab.IPv6).requests() {
			if result := w.client.Ask(request); result.Backend != w.a1.Name {
				w.Errorf("%s was %s, want the last good rules to lead to a1", request, result)
			}
		}
		w.eventually(func() error {
			status, body := w.health("/livez")
			if status != http.StatusServiceUnavailable || body.Healthy || !body.Status[lab.IPv4].Healthy ||
				body.Status[lab.IPv6].Healthy {
				return fmt.Errorf("/livez answers %d %+v, want 503 because of IPv6 alone", status, body)
			}
			return nil
		})
		w.must(w.outside.ExpectStatus(healthCheckURL(w.a.IPs, lab.IPv4, web), http.StatusServiceUnavailable))
		failures := "kubeproxy_sync_proxy_rules_iptables_restore_failures_total"
		if w.backend == lab.NFTables {
			failures = "kubeproxy_sync_proxy_rules_nftables_sync_failures_total"
		}
		if w.metrics().Sum(failures, "ip_family=IPv6") == 0 {
			w.Error("no failure was counted")
		}

		fault.off()
		w.await(w.client, clusterIP(web), servedBy(w.a2))
		w.awaitStatus(lab.HealthURL+"/livez", http.StatusOK)
	})
}

func TestAFamilyWithoutServicesNeverFailsHealth(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		web := w.service("web", ready(w.a1), singleStack(lab.IPv4))
		w.startWithFault(lab.IPv6).on()

		// Both changes concern both families, and the second needs an IPv6 write.
		w.setZone("east")
		_, err := w.a.IPTables(w.backend, lab.IPv6, "-t", "nat", "-F")
		w.must(err)
		w.awaitChecks(4) // Health waits two seconds for a change.

		w.awaitStatus(lab.HealthURL+"/livez", http.StatusOK)
		w.expect(w.client, clusterIP(web), servedBy(w.a1))
	})
}

func TestOnlyTheNodesOwnFamilyMustBeAvailable(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		web := w.service("web", ready(w.a1))
		w.must(w.a.Sysctl("net/ipv6/conf/all/disable_ipv6=1"))
		w.start()
		w.expect(w.client, clusterIP(web).only(lab.IPv4), servedBy(w.a1))

		w.updateNode(func(n *corev1.Node) {
			n.Status.Addresses = []corev1.NodeAddress{{Type: corev1.NodeInternalIP,
				Address: w.a.IPs[lab.IPv6].String()}}
		})
		w.awaitStatus(lab.HealthURL+"/readyz", http.StatusServiceUnavailable)
		w.awaitLog(`(?m)^E.*own IP family.*disable_ipv6`)

		w.must(w.a.Sysctl("net/ipv6/conf/lo/disable_ipv6=0"))
		w.awaitStatus(lab.HealthURL+"/readyz", http.StatusOK)
	})
}
