//go:build neighbours

package e2e

import (
	"context"
	"fmt"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/sluice/sluice/test/lab"
)

// oneFlannel lets one site run Flannel at a time. It follows every Node that it has marked, and
// the nodes of all sites have the same addresses.
var oneFlannel sync.Mutex

const flannelConfig = `{"Network": %q, "EnableIPv6": true, "IPv6Network": %q,
"EnableNFTables": %t, "Backend": {"Type": "vxlan"}}`

// startFlannel replaces the lab's routes to pods by Flannel's tunnel.
func (s *site) startFlannel(withNFTables bool) {
	s.Helper()
	oneFlannel.Lock()
	s.Cleanup(oneFlannel.Unlock)
	if inGuest {
		_, err := s.a.Run("modprobe", "-a", "br_netfilter", "vxlan")
		s.must(err)
	}
	v4, v6, _ := strings.Cut(lab.ClusterCIDR, ",")
	config := s.file("net-conf.json", fmt.Sprintf(flannelConfig, v4, v6, withNFTables))
	for node, other := range map[*lab.Node]*lab.Node{s.a: s.b, s.b: s.a} {
		s.Cleanup(func() {
			s.must(controlPlane.Client.CoreV1().Nodes().Delete(context.Background(), node.Name, metav1.DeleteOptions{}))
		})
		// Flannel counts on there being one, as every kubelet makes sure.
		s.patchNode(node, `{"annotations": {"volumes.kubernetes.io/controller-managed-attach-detach": "true"}}`)
		s.ip(node, "-4 route del "+other.PodCIDRs[lab.IPv4].String())
		s.ip(node, "-6 route del "+other.PodCIDRs[lab.IPv6].String())
		s.startProgram(node, node.Namespace, program{name: "flannel", env: []string{"NODE_NAME=" + node.Name},
			args: []string{
				"--kube-subnet-mgr", "--kubeconfig-file=" + controlPlane.AdminKubeconfig, "--ip-masq", "--iface=eth0",
				"--net-config-path=" + config, "--subnet-file=" + filepath.Join(node.Dir, "subnet.env"),
			}})
	}
	s.listen(s.outside, lab.TargetPort)
	s.awaitSeen(s.client, at(s.b1.IPs, lab.TargetPort), seenAs{s.b1.Namespace: s.client.IPs})
	for _, pod := range []*lab.Pod{s.a1, s.b1} {
		s.awaitSeen(pod.Namespace, at(s.outside.IPs, lab.TargetPort), seenAs{s.outside: pod.Node.IPs})
	}
}

// tunnelIPs are the node's addresses on Flannel's links: the first of its pod CIDRs.
func tunnelIPs(node *lab.Node) lab.IPs {
	return lab.IPs{lab.IPv4: node.PodCIDRs[lab.IPv4].Addr(), lab.IPv6: node.PodCIDRs[lab.IPv6].Addr()}
}

func TestNeighbourFlannel(t *testing.T) {
	t.Parallel()
	for _, tool := range []string{"iptables", "nftables"} {
		t.Run("masquerading-in-"+tool, func(t *testing.T) {
			neighbourScenario(t, everyMode, func(s *site) trial {
				s.startFlannel(tool == "nftables")
				return s.flannelTrial()
			})
		})
	}
}

func (s *site) flannelTrial() trial {
	a1, b1 := s.a1.Namespace, s.b1.Namespace
	web := s.service("web", ready(s.a1, s.b1), asNodePort)
	local := s.service("local", ready(s.a1, s.b1), asNodePort, externalLocal)
	onlyOnB := s.service("only-on-b", ready(s.b1), asNodePort, externalLocal)
	database := s.service("database", []member{func(family lab.Family) discoveryv1.Endpoint {
		return discoveryv1.Endpoint{Addresses: []string{s.outside.IPs[family].String()}}
	}})
	masqueradedOnA := seenAs{a1: s.a.Gateway, b1: tunnelIPs(s.a)}
	masqueradedOnB := seenAs{a1: tunnelIPs(s.b), b1: s.b.Gateway}

	check := func() {
		s.expectSeen(s.client, clusterIP(web), seenAs{a1: s.client.IPs, b1: s.client.IPs})
		s.expectSeen(s.a.Namespace, clusterIP(web), masqueradedOnA)
		// Hairpins.
		s.expectSeen(a1, clusterIP(web), seenAs{a1: s.a.Gateway, b1: a1.IPs})
		s.expectSeen(b1, clusterIP(web), seenAs{a1: b1.IPs, b1: s.b.Gateway})

		s.expectSeen(s.outside, nodePort(s.a, web), masqueradedOnA)
		s.expectSeen(s.outside, nodePort(s.b, web), masqueradedOnB)
		s.expectSeen(s.client, nodePort(s.b, web), masqueradedOnB)
		s.expectSeen(s.outside, nodePort(s.a, local), seenAs{a1: s.outside.IPs})
		s.expectSeen(s.outside, nodePort(s.b, local), seenAs{b1: s.outside.IPs})
		for _, request := range nodePort(s.a, onlyOnB).requests() {
			request.Timeout = deniedWait
			// IPVS falls back on other nodes' endpoints, whose answers Flannel's masquerading brings back.
			if result := s.outside.Ask(request); !s.inIPVS() && result.Outcome == lab.Served {
				s.Errorf("%s was %s, though the node has no endpoint", request, result)
			}
		}

		// Only Flannel masquerades these.
		s.expectSeen(s.client, clusterIP(database), seenAs{s.outside: s.a.IPs})
		s.expectSeen(s.client, nodePort(s.b, local), seenAs{b1: s.a.IPs})
	}
	return trial{nodes: []*lab.Node{s.a, s.b}, check: check, traffic: func(l load) {
		l.connectInTurn(s.client, clusterIP(web), clusterIP(database))
		l.connectInTurn(s.outside, nodePort(s.a, web), nodePort(s.b, local))
		l.converse(s.client, clusterIP(onlyOnB).over(lab.TCP))
		l.converse(s.outside, nodePort(s.b, web).over(lab.TCP))
	}}
}
