package e2e

import (
	"errors"
	"net/netip"
	"slices"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/sluice/sluice/test/lab"
)

func affinity(seconds int32) edit {
	return func(s *corev1.Service) {
		s.Spec.SessionAffinity = corev1.ServiceAffinityClientIP
		s.Spec.SessionAffinityConfig = &corev1.SessionAffinityConfig{
			ClientIP: &corev1.ClientIPConfig{TimeoutSeconds: &seconds},
		}
	}
}

// A crowd is many outside clients, each with an address of its own.
type crowd struct {
	w        *world
	requests []lab.Request
}

// newCrowd is large enough that chance cannot repeat its choices, and small
// enough for the kernel's lists of recent clients.
func (w *world) newCrowd(to target) crowd {
	w.Helper()
	c := crowd{w: w}
	for family, prefix := range map[lab.Family]string{lab.IPv4: "198.51.100.0/24", lab.IPv6: "2001:db8:2::/64"} {
		addresses := netip.MustParsePrefix(prefix)
		w.must(w.outside.AnswerFor(addresses))
		for from, i := addresses.Addr().Next(), 0; i < 30; from, i = from.Next(), i+1 {
			c.requests = append(c.requests, lab.Request{To: to.ips.Port(family, to.port), From: from})
		}
	}
	return c
}

// visit returns the backend that each client reaches.
func (c crowd) visit() []string {
	c.w.Helper()
	var backends []string
	for _, request := range c.requests {
		result := c.w.outside.Ask(request)
		if result.Err != nil {
			c.w.Fatalf("%s to %s: %s", request.From, request, result)
		}
		backends = append(backends, result.Backend)
	}
	return backends
}

func (c crowd) expectStillAt(backends []string) {
	c.w.Helper()
	if got := c.visit(); !slices.Equal(got, backends) {
		c.w.Errorf("clients moved:\nfrom %v\n  to %v", backends, got)
	}
}

func TestAffinity(t *testing.T) {
	scenario(t, func(w *world) {
		web := w.service("web", ready(w.a1, w.b1, w.b2), affinity(3600))
		w.start()
		crowd := w.newCrowd(clusterIP(web))

		first := crowd.visit()
		if got := slices.Compact(slices.Sorted(slices.Values(first))); len(got) != 3 {
			w.Errorf("clients were spread over %v, want three pods", got)
		}
		crowd.expectStillAt(first)

		w.setEndpoints(web, ready(w.a1, w.a2, w.b1)...)
		w.settle()
		second := crowd.visit()
		for i := range first {
			if moved := first[i] != second[i]; moved != (first[i] == w.b2.Name) {
				w.Errorf("a client went from %s to %s, want those of b2 to move and no others", first[i], second[i])
			}
		}
		crowd.expectStillAt(second)
	})
}

func TestAffinityLastsWhileTheClientIsActive(t *testing.T) {
	scenario(t, func(w *world) {
		const timeout = 4 * time.Second
		web := w.service("web", ready(w.a1, w.b1), affinity(int32(timeout.Seconds())))
		w.start()
		crowd := w.newCrowd(clusterIP(web))

		var first []string
		w.eventually(func() error {
			last := time.Now()
			first = crowd.visit()
			for end := time.Now().Add(timeout + time.Second); time.Now().Before(end); time.Sleep(timeout / 20) {
				began, got := time.Now(), crowd.visit()
				if time.Since(last) > timeout*3/4 {
					return errors.New("the machine stalled, so clients may have been idle for too long")
				}
				if !slices.Equal(got, first) {
					w.Fatalf("clients moved:\nfrom %v\n  to %v", first, got)
				}
				last = began
			}
			return nil
		})
		time.Sleep(timeout + time.Second)
		if slices.Equal(crowd.visit(), first) {
			w.Error("idle clients kept their endpoints beyond the timeout")
		}
	})
}

func TestAffinityKeepsHairpinAndLocalPolicy(t *testing.T) {
	scenario(t, func(w *world) {
		web := w.service("web", ready(w.a1), asNodePort, externalLocal, affinity(3600))
		w.start()
		w.expect(w.a1.Namespace, clusterIP(web), masqueradedTo(w.a1))
		w.expect(w.client, clusterIP(web), servedBy(w.a1))

		// Clients that stick to b1 through the cluster IP must not reach it here.
		w.setEndpoints(web, ready(w.a1, w.b1)...)
		w.settle()
		w.newCrowd(clusterIP(web)).visit()
		local := w.newCrowd(nodePort(w.a, web))
		local.expectStillAt(slices.Repeat([]string{w.a1.Name}, len(local.requests)))
	})
}
