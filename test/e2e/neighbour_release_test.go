//go:build neighbours

package e2e

import (
	"strings"
	"testing"

	"github.com/sluice/sluice/test/debian"
	"github.com/sluice/sluice/test/lab"
)

// hack/test-neighbours.sh runs this with each release's API server and kube-proxy.
func TestNeighbourRelease(t *testing.T) {
	modes := []proxyMode{modeIPTables, modeLegacy, modeIPVS}
	if apiRelease().Minor() >= 29 {
		modes = append(modes, modeNFTables)
	}
	neighbourScenario(t, modes, func(s *site) trial {
		s.expectKubeProxyOfTheRelease()
		web := s.exposed(ready(s.a1, s.b1), sourceRanges("192.0.2.0/24", "2001:db8::/64"))
		local := s.service("local", ready(s.a1, s.b1), asNodePort, externalLocal)
		sticky := s.service("sticky", ready(s.a2, s.b2), affinity(3600))
		filled, emptied := s.service("one", nil, asNodePort), s.service("other", ready(s.b1), asNodePort)
		flags, tools := []string(nil), ""
		alpha := s.mode == modeNFTables && apiRelease().Minor() < 31
		if alpha { // nft 1.0.6 cannot load its rules.
			flags, tools = []string{"--feature-gates=NFTablesProxyMode=true"}, s.toolsOf(debian.Trixie).Bin()
		}
		return trial{
			flags: flags, upstreamPath: tools,
			// No rule of the proxy before may go on serving a Service, or refusing it.
			started: func() {
				s.expectMode()
				s.setEndpoints(filled, s.b1.Endpoint)
				s.setEndpoints(emptied)
				s.settle()
				s.is(lab.Served, s.client, clusterIP(filled))
				s.is(lab.Served, s.outside, nodePort(s.a, filled))
				s.is(lab.Refused, s.client, clusterIP(emptied))
				filled, emptied = emptied, filled
			},
			check: func() {
				s.is(lab.Served, s.client, clusterIP(web), clusterIP(sticky))
				s.is(lab.Served, s.a.Namespace, clusterIP(web), nodePort(s.a, web))
				s.is(lab.Served, s.outside, balancer, external)
				if !alpha || s.isSluice(s.a) { // It admits every source.
					s.is(lab.Lost, s.client, balancer.over(lab.TCP))
				}
				s.expect(s.outside, nodePort(s.a, local), servedBy(s.a1))
			},
			traffic: func(l load) {
				// Before 1.32, kube-proxy deletes the Services' UDP flows when it starts, which can lose a reply.
				if rollback := s.isSluice(s.a); !rollback || apiRelease().Minor() >= 32 {
					l.connect(s.client, clusterIP(web).over(lab.UDP))
				}
				l.connect(s.client, clusterIP(web).over(lab.TCP))
				l.connect(s.a2.Namespace, clusterIP(sticky).over(lab.TCP))
				l.connect(s.outside, nodePort(s.a, local).over(lab.TCP))
				l.converse(s.outside, balancer.over(lab.TCP))
			},
		}
	})
}

func (s *site) expectKubeProxyOfTheRelease() {
	s.Helper()
	got, err := s.a.Run(s.upstreamOptions().Binary, "--version")
	s.must(err)
	if !strings.Contains(got, apiRelease().String()) {
		s.Fatalf("kube-proxy is %s, and the API server %s", got, apiRelease())
	}
}

// expectMode is for kube-proxy 1.25, which takes mode iptables if it cannot have its own.
func (s *site) expectMode() {
	s.Helper()
	response, err := s.a.Get(lab.MetricsURL + "/proxyMode")
	s.must(err)
	if "--proxy-mode="+response.Body != s.mode.flag {
		s.Fatalf("the mode is %s, want %s", response.Body, s.mode.flag)
	}
}
