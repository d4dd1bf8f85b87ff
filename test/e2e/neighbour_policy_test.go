//go:build neighbours

package e2e

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/sluice/sluice/test/lab"
)

// strangerIPs are more addresses of the outside client, which no policy admits.
var strangerIPs = lab.ParseIPs("198.51.100.7", "2001:db8:2::7")

const (
	// The pod a1 admits friends, and the outside client's usual addresses.
	ingressPolicy = `
metadata: {name: ingress}
spec:
  podSelector: {matchLabels: {role: server}}
  ingress:
  - from:
    - podSelector: {matchLabels: {role: friend}}
    - ipBlock: {cidr: 192.0.2.100/32}
    - ipBlock: {cidr: "2001:db8::100/128"}`
	// The stranger may reach a1 and b2, and so not b1.
	egressPolicy = `
metadata: {name: egress}
spec:
  podSelector: {matchLabels: {role: stranger}}
  policyTypes: [Egress]
  egress:
  - to: [podSelector: {matchExpressions: [{key: role, operator: In, values: [server, open]}]}]`
)

// enforcePolicies returns when node a does so. The pod client is a friend, and a2 a stranger.
func (s *site) enforcePolicies() {
	s.Helper()
	s.createPod(s.a, s.client, map[string]string{"role": "friend"})
	for pod, role := range map[*lab.Pod]string{s.a1: "server", s.a2: "stranger", s.b1: "closed", s.b2: "open"} {
		s.createPod(pod.Node, pod.Namespace, map[string]string{"role": role})
	}
	s.createNetworkPolicy(ingressPolicy)
	s.createNetworkPolicy(egressPolicy)
	for _, ip := range strangerIPs {
		s.must(s.outside.AddAddress("lo", netip.PrefixFrom(ip, ip.BitLen())))
	}
	s.startPolicyEngine(s.a)
	direct := func(from *lab.Namespace, to *lab.Pod) attempt { return attempt{from, at(to.IPs, lab.TargetPort)} }
	s.eventually(func() error {
		return errors.Join(s.separates(direct(s.client, s.a1), direct(s.a2.Namespace, s.a1)),
			s.separates(direct(s.a2.Namespace, s.b2), direct(s.a2.Namespace, s.b1)))
	})
}

// An attempt is a client and where it connects to.
type attempt struct {
	from *lab.Namespace
	to   target
}

// askThroughQueue allows for a second try. The engine judges first packets in user space, which may take
// longer than a SYN waits, and the kernel drops what is queued whenever a hook is removed.
func askThroughQueue(from *lab.Namespace, request lab.Request) (result lab.Result) {
	request.Timeout = 5 * time.Second
	for range 3 {
		if result = from.Ask(request); result.Outcome != lab.Lost {
			break
		}
	}
	return result
}

// separates checks that one attempt is served and the other dropped. The denied packets go first, so the
// engine has judged them by the time that the others are answered.
func (s *site) separates(admitted, denied attempt) (err error) {
	flows := map[lab.Request]*lab.Flow{}
	for _, request := range denied.to.requests() {
		request.Timeout = time.Millisecond
		flow, result := denied.from.Open(request)
		defer flow.Close()
		flows[request], err = flow, errors.Join(err, unanswered(denied.from, request, result))
	}
	for _, request := range admitted.to.requests() {
		if result := askThroughQueue(admitted.from, request); result.Outcome != lab.Served {
			err = errors.Join(err, fmt.Errorf("%s to %s was %s, want it admitted", admitted.from.Name, request, result))
		}
	}
	if err != nil {
		return err
	}
	for request, flow := range flows {
		err = errors.Join(err, unanswered(denied.from, request, flow.KeepWaiting(20*time.Millisecond)))
	}
	return err
}

func unanswered(from *lab.Namespace, request lab.Request, result lab.Result) error {
	if errors.Is(result.Err, os.ErrDeadlineExceeded) {
		return nil
	}
	return fmt.Errorf("%s to %s was %s, want it denied", from.Name, request, result)
}

// The engine needs "nft queue", so this runs in a guest.
func TestNeighbourNetworkPolicies(t *testing.T) {
	neighbourScenario(t, everyMode, func(s *site) trial {
		s.enforcePolicies()
		web := s.exposed(ready(s.a1))
		local := s.service("local", ready(s.a1), asLoadBalancer, externalLocal, internalLocal, affinity(60))
		localBalancerIPs := lab.ParseIPs("203.0.113.3", "2001:db8:1::3")
		s.setIngress(local, ingress(localBalancerIPs, corev1.LoadBalancerIPModeVIP)...)
		closed, open := s.service("closed", ready(s.b1), asNodePort), s.service("open", ready(s.b2), asNodePort)

		stranger := s.a2.Namespace
		// Each pair is an admitted attempt and a denied one.
		pairs := [][2]attempt{
			{{stranger, clusterIP(open)}, {stranger, clusterIP(closed)}},
			{{stranger, nodePort(s.a, open)}, {stranger, nodePort(s.a, closed)}},
		}
		for _, to := range []target{
			clusterIP(web), nodePort(s.a, web), balancer, external,
			clusterIP(local), nodePort(s.a, local), at(localBalancerIPs, lab.ServicePort),
		} {
			pairs = append(pairs, [2]attempt{{s.client, to}, {stranger, to}},
				[2]attempt{{s.outside, to}, {s.outside, to.from(strangerIPs)}})
		}
		check := func() {
			for _, pair := range pairs {
				if err := s.separates(pair[0], pair[1]); err != nil {
					s.Error(err)
				}
			}
		}
		return trial{check: check, traffic: func(l load) {
			turn := 0
			l.add("admitted and denied clients", func() lab.Result {
				turn++
				if err := s.separates(pairs[turn%len(pairs)][0], pairs[turn%len(pairs)][1]); err != nil {
					return lab.Result{Outcome: lab.Failed, Err: err}
				}
				return lab.Result{Outcome: lab.Served}
			})
		}}
	})
}
