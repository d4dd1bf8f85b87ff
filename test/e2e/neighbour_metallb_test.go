//go:build neighbours

package e2e

import (
	"bytes"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"

	"github.com/sluice/sluice/test/lab"
)

// These are on the nodes' segment, so the outside client must ask who has them.
var (
	announcedIPs      = lab.ParseIPs("192.0.2.201", "2001:db8::201")
	announcedLocalIPs = lab.ParseIPs("192.0.2.202", "2001:db8::202")
)

// startSpeakers runs MetalLB's speaker on both nodes. The scenario plays its controller, which only
// writes addresses into a Service's status.
func (s *site) startSpeakers() {
	s.Helper()
	definitions, err := filepath.Glob(filepath.Join(s.built("metallb-crds"), "*.yaml"))
	s.must(err)
	for _, path := range definitions {
		text, err := os.ReadFile(path)
		s.must(err)
		s.post("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", string(text))
	}
	const header = "apiVersion: metallb.io/v1beta1\nmetadata: {name: lab}\n"
	api := "/apis/metallb.io/v1beta1/namespaces/" + s.namespace
	s.post(api+"/ipaddresspools", header+`kind: IPAddressPool
spec: {addresses: [192.0.2.200/29, "2001:db8::200/125"]}`)
	s.post(api+"/l2advertisements", header+fmt.Sprintf(`kind: L2Advertisement
spec:
  interfaces: [eth0]
  nodeSelectors: [matchLabels: {%s: %s}, matchLabels: {%[1]s: %[3]s}]`, corev1.LabelHostname, s.a.Name, s.b.Name))

	for _, node := range []*lab.Node{s.a, s.b} {
		s.createPod(node, node.Namespace, nil)
		s.startProgram(node, node.Namespace, program{name: "speaker",
			env: []string{"KUBECONFIG=" + controlPlane.AdminKubeconfig, "METALLB_POD_NAME=" + node.Name},
			// The class hides the Services of other sites.
			args: []string{"--namespace=" + s.namespace, "--node-name=" + node.Name, "--lb-class=" + s.namespace}})
	}
	s.askSegmentFor(announcedIPs, announcedLocalIPs)
}

func (s *site) announced(name string, ips lab.IPs, members []member, edits ...edit) *corev1.Service {
	s.Helper()
	service := s.service(name, members, append(edits, asLoadBalancer, func(service *corev1.Service) {
		service.Spec.LoadBalancerClass = &s.namespace
	})...)
	s.setIngress(service, ingress(ips, corev1.LoadBalancerIPModeVIP)...)
	return service
}

// announceFrom takes the other node out of load balancing, as an administrator does before its maintenance.
func (s *site) announceFrom(wanted *lab.Node) {
	s.Helper()
	for _, node := range []*lab.Node{s.a, s.b} {
		value := `"true"`
		if node == wanted || wanted == nil {
			value = "null"
		}
		s.patchNode(node, fmt.Sprintf(`{"labels": {%q: %s}}`, corev1.LabelNodeExcludeBalancers, value))
	}
}

// whoHas broadcasts an ARP request from outside, and returns the names of the nodes that answer.
func (s *site) whoHas(ip netip.Addr) []string {
	s.Helper()
	const arp = unix.ETH_P_ARP&0xff<<8 | unix.ETH_P_ARP>>8 // In network byte order.
	link, err := s.outside.Netlink.LinkByName("eth0")
	s.must(err)
	var fd int
	s.must(s.outside.Do(func() (err error) {
		fd, err = unix.Socket(unix.AF_PACKET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, arp)
		return err
	}))
	defer unix.Close(fd)
	request := slices.Concat([]byte{0, 1, 8, 0, 6, 4, 0, 1}, link.Attrs().HardwareAddr,
		s.outside.IPs[lab.IPv4].AsSlice(), make([]byte, 6), ip.AsSlice())
	everybody := &unix.SockaddrLinklayer{Protocol: arp, Ifindex: link.Attrs().Index, Halen: 6}
	copy(everybody.Addr[:], bytes.Repeat([]byte{0xff}, 6))
	s.must(unix.Sendto(fd, request, 0, everybody))

	names := map[string]bool{}
	for end := time.Now().Add(deniedWait); lab.Await(fd, unix.POLLIN, time.Until(end)) == nil; {
		reply := make([]byte, len(request))
		_, err := unix.Read(fd, reply)
		s.must(err)
		for _, node := range []*lab.Node{s.a, s.b} {
			theirs, err := node.Netlink.LinkByName("eth0")
			s.must(err)
			// The operation is a reply, from this hardware address, about that IP address.
			if bytes.HasPrefix(reply[6:], slices.Concat([]byte{0, 2}, theirs.Attrs().HardwareAddr, ip.AsSlice())) {
				names[node.Name] = true
			}
		}
	}
	return slices.Sorted(maps.Keys(names))
}

func (s *site) awaitARPFrom(ips lab.IPs, nodes ...*lab.Node) {
	s.Helper()
	var want []string
	for _, node := range nodes {
		want = append(want, node.Name)
	}
	s.eventually(func() error {
		if got := s.whoHas(ips[lab.IPv4]); !slices.Equal(got, want) {
			return fmt.Errorf("%v answer ARP for %s, want %v", got, ips[lab.IPv4], want)
		}
		return nil
	})
}

func TestNeighbourMetalLB(t *testing.T) {
	neighbourScenario(t, everyMode, func(s *site) trial {
		s.startSpeakers()
		s.announceFrom(s.a)
		a1, b1 := s.a1.Namespace, s.b1.Namespace
		s.announced("web", announcedIPs, ready(s.a1, s.b1))
		local := s.announced("local", announcedLocalIPs, ready(s.a1, s.b1), externalLocal)
		toWeb, toLocal := at(announcedIPs, lab.ServicePort), at(announcedLocalIPs, lab.ServicePort)

		expectOn := func(node *lab.Node, pod *lab.Pod, masqueraded seenAs) {
			s.Helper()
			s.awaitARPFrom(announcedIPs, node)
			s.awaitARPFrom(announcedLocalIPs, node)
			s.awaitSeen(s.outside, toWeb, masqueraded)
			s.awaitSeen(s.outside, toLocal, seenAs{pod.Namespace: s.outside.IPs})
		}
		expectOnA := func() { expectOn(s.a, s.a1, seenAs{a1: s.a.Gateway, b1: s.a.IPs}) }
		check := func() {
			expectOnA()
			s.Log("both addresses fail over")
			s.announceFrom(s.b)
			expectOn(s.b, s.b1, seenAs{a1: s.b.IPs, b1: s.b.Gateway})

			s.Log("under Local, the address follows the endpoint")
			s.setEndpoints(local, s.a1.Endpoint)
			s.announceFrom(nil)
			s.awaitARPFrom(announcedLocalIPs, s.a)
			s.awaitSeen(s.outside, toLocal, seenAs{a1: s.outside.IPs})
			s.setEndpoints(local, s.b1.Endpoint)
			s.awaitARPFrom(announcedLocalIPs, s.b)
			s.awaitSeen(s.outside, toLocal, seenAs{b1: s.outside.IPs})

			s.setEndpoints(local, ready(s.a1, s.b1)...)
			s.announceFrom(s.a)
			s.settle()
			expectOnA()
		}
		return trial{nodes: []*lab.Node{s.a, s.b}, flags: []string{"--ipvs-strict-arp"}, check: check,
			traffic: func(l load) {
				l.connectInTurn(s.outside, toWeb, toLocal)
				l.converse(s.outside, toLocal.over(lab.TCP))
			}}
	})
}

// Every node then answers ARP beside the speaker, so a client may reach any. MetalLB's own docs forbid this
// setting, but clusters have it, and whatever works there must go on working.
func TestNeighbourMetalLBWithoutStrictARP(t *testing.T) {
	neighbourScenario(t, []proxyMode{modeIPVS}, func(s *site) trial {
		s.startSpeakers()
		s.announceFrom(s.a)
		s.announced("local", announcedLocalIPs, ready(s.a1, s.b1), externalLocal)
		toLocal := at(announcedLocalIPs, lab.ServicePort)
		onA, onB := seenAs{s.a1.Namespace: s.outside.IPs}, seenAs{s.b1.Namespace: s.outside.IPs}
		check := func() {
			s.awaitSeen(s.outside, toLocal.only(lab.IPv6), onA)
			s.awaitARPFrom(announcedLocalIPs, s.a, s.b)
			s.eventually(func() error {
				errA := seen(s.outside, toLocal.only(lab.IPv4), onA)
				errB := seen(s.outside, toLocal.only(lab.IPv4), onB)
				if errA == nil || errB == nil {
					return nil
				}
				return errors.Join(errA, errB)
			})
			s.Log("the speaker's announcement still moves the client")
			s.announceFrom(s.b)
			s.awaitSeen(s.outside, toLocal, onB)
			s.announceFrom(s.a)
			s.awaitSeen(s.outside, toLocal, onA)
		}
		return trial{nodes: []*lab.Node{s.a, s.b}, check: check,
			traffic: func(l load) { l.connectInTurn(s.outside, toLocal) }}
	})
}
