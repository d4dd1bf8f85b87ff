//go:build neighbours

package e2e

import (
	"testing"
	"time"

	"github.com/sluice/sluice/test/lab"
)

const friendsOnly = `
metadata: {name: friends-only}
spec:
  podSelector: {matchLabels: {role: server}}
  ingress: [from: [podSelector: {matchLabels: {role: friend}}]]`

// The engine runs on the servers' node, where it denies node a's probes as it does any stranger.
func TestNeighbourFailoverUnderNetworkPolicies(t *testing.T) {
	atSite(t, "fresh", everyMode[0], func(s *site) {
		friend, stranger := s.client, s.a2.Namespace
		s.createPod(s.a, friend, map[string]string{"role": "friend"})
		s.createPod(s.a, stranger, map[string]string{"role": "stranger"})
		for _, pod := range []*lab.Pod{s.b1, s.b2} {
			s.createPod(s.b, pod.Namespace, map[string]string{"role": "server"})
		}
		s.createNetworkPolicy(friendsOnly)
		s.startPolicyEngine(s.b)
		web := clusterIP(s.service("web", ready(s.b1, s.b2))).over(lab.TCP).only(lab.IPv4)
		s.start()
		direct := at(s.b1.IPs, lab.TargetPort)
		s.eventually(func() error { return s.separates(attempt{friend, direct}, attempt{s.a.Namespace, direct}) })

		// The emulated machine can take little traffic.
		repeat := func(from *lab.Namespace, timeout time.Duration) (streams []*lab.Traffic) {
			request := web.requests()[0]
			request.Patient, request.Timeout = true, timeout
			for range 6 {
				stream := from.Traffic(request, 500*time.Millisecond)
				s.Cleanup(func() { stream.Stop() })
				streams = append(streams, stream)
			}
			return streams
		}
		repeat(stranger, 2*time.Second)
		s.awaitInquiries()
		friends := repeat(friend, patience)
		s.awaitInquiries()
		s.expectSeries(ejections, 0)

		s.must(s.b1.Filter(lab.Silence))
		s.awaitSeries(ejections, 1)
		s.revive(s.b1)
		s.awaitLog("An ejection has ended.*answers clients")
		for _, stream := range friends {
			s.must(stream.Stop().Only(lab.Served))
		}
	})
}
