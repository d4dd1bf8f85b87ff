//go:build neighbours

package e2e

import (
	"fmt"
	"net/netip"
	"strings"
	"syscall"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/vishvananda/netlink"
	corev1 "k8s.io/api/core/v1"

	"github.com/sluice/sluice/test/debian"
	"github.com/sluice/sluice/test/lab"
)

// aService returns a Service, a check of its frontends, and traffic for them.
func (s *site) aService() (web *corev1.Service, serves func(), traffic func(load)) {
	web = s.exposed(ready(s.a1, s.b1))
	serves = func() {
		s.Helper()
		s.is(lab.Served, s.client, clusterIP(web))
		s.is(lab.Served, s.a.Namespace, clusterIP(web))
		s.is(lab.Served, s.outside, nodePort(s.a, web), balancer)
	}
	return web, serves, func(l load) {
		l.connect(s.client, clusterIP(web))
		l.connect(s.outside, nodePort(s.a, web))
		l.converse(s.outside, balancer.over(lab.TCP))
	}
}

// ownRules returns a check that node a has the rules that match a pattern, just as now.
func (s *site) ownRules(pattern string) (expectUnchanged func()) {
	s.Helper()
	read := func() (rules lab.Rules) {
		for _, family := range lab.Families {
			rules = append(append(rules, s.rules(family, "filter")...), s.rules(family, "nat")...)
		}
		return rules.Matching(pattern)
	}
	before := read()
	if len(before) == 0 {
		s.Fatalf("no rule matches %s", pattern)
	}
	return func() {
		s.Helper()
		if diff := cmp.Diff(before, read()); diff != "" {
			s.Errorf("the rules that match %s changed (-before +after):\n%s", pattern, diff)
		}
	}
}

// ufw denies what comes in and what is routed. It has the rules that kube-proxy needs in each mode, and no more.
func TestNeighbourUFW(t *testing.T) {
	neighbourScenario(t, everyBackend, func(s *site) trial {
		web, serves, traffic := s.aService()
		s.listen(s.a.Namespace, sshPort, otherPort)
		root := s.newChroot(s.a, debian.UFW)
		ufw := func(format string, args ...any) {
			s.Helper()
			words := strings.Fields("ufw " + fmt.Sprintf(format, args...))
			if out, err := s.a.Output(root.command(words...)); err != nil {
				s.Fatal(err, out)
			}
		}
		ufw("allow %d", sshPort)
		switch s.mode {
		case modeNFTables:
			ufw("route allow %d", lab.TargetPort)
		case modeIPVS:
			ufw("allow %d", lab.ServicePort)
			ufw("allow %d", web.Spec.Ports[0].NodePort)
		default:
			ufw("route allow in on %s", lab.PodBridge)
		}
		ufw("--force enable")
		expectItsRules := s.ownRules(`ufw|^:(INPUT|FORWARD) DROP`)
		bothWork := func() {
			s.Helper()
			serves()
			s.is(lab.Served, s.outside, at(s.a.IPs, sshPort))
			s.is(lab.Lost, s.outside, at(s.a.IPs, otherPort).over(lab.TCP))
		}
		return trial{
			started: expectItsRules,
			check: func() {
				bothWork()
				ufw("reload")
				bothWork()
				ufw("disable")
				serves()
				ufw("--force enable")
				bothWork()
				expectItsRules()
			},
			traffic: traffic,
		}
	})
}

// Docker sets the FORWARD policy to DROP when it turns forwarding on, and puts its chains first at each start.
func TestNeighbourDocker(t *testing.T) {
	neighbourScenario(t, everyBackend, func(s *site) trial {
		_, serves, traffic := s.aService()
		root := s.newChroot(s.a, debian.Docker)
		root.write("etc/docker/daemon.json", `{"storage-driver": "vfs", "bip": "172.17.0.1/16"}`)
		start := func() *lab.Process {
			s.Helper()
			s.must(s.a.Sysctl("net/ipv4/ip_forward=0"))
			daemon := root.launch("dockerd")
			s.awaitLogOf(daemon, "API listen on", 1)
			return daemon
		}
		daemon := start()
		switch s.mode { // What a network plugin would accept.
		case modeNFTables:
			s.rule("-A FORWARD -m conntrack --ctstate DNAT -j ACCEPT")
		case modeIPTables, modeLegacy:
			s.rule("-A FORWARD -i %s -j ACCEPT", lab.PodBridge)
		}
		container := s.addContainer(daemon)
		s.listen(s.outside, otherPort)
		expectItsRules := s.ownRules(`DOCKER|docker0|^:FORWARD DROP`)
		bothWork := func() {
			s.Helper()
			serves()
			s.is(lab.Lost, s.outside, at(s.a1.IPs, lab.TargetPort).only(lab.IPv4).over(lab.TCP))
			// The outside host has no route to a container, so an answer shows that Docker masquerades.
			s.becomes(lab.Served, container, at(s.outside.IPs, otherPort).only(lab.IPv4))
			expectItsRules()
		}
		return trial{
			started: expectItsRules,
			check: func() {
				bothWork()
				s.must(daemon.Stop())
				daemon = start()
				bothWork()
			},
			traffic: traffic,
		}
	})
}

// addContainer plugs a namespace into docker0. A real container would need the machine's cgroups.
func (s *site) addContainer(daemon *lab.Process) *lab.Namespace {
	s.Helper()
	container, err := lab.NewNamespace("container")
	s.must(err)
	s.Cleanup(container.Close)
	container.IPs = lab.ParseIPs("172.17.0.2")
	link := netlink.NewVeth(netlink.NewLinkAttrs())
	link.Name, link.PeerName, link.PeerNamespace = "eth0", "container", netlink.NsPid(daemon.PID())
	s.must(container.Netlink.LinkAdd(link))
	s.must(container.Netlink.LinkSetUp(link))
	s.must(container.AddAddress("eth0", netip.MustParsePrefix("172.17.0.2/16")))
	s.must(container.Route(netip.MustParsePrefix("0.0.0.0/0"), netip.MustParseAddr("172.17.0.1")))
	s.ip(s.a, "link set container master docker0 up")
	return container
}

// awaitLogOf waits until a process has logged a text that many times.
func (s *site) awaitLogOf(process *lab.Process, text string, times int) {
	s.Helper()
	s.eventually(func() error {
		if process.Exited() {
			s.Fatalf("the process has ended before it logged %q", text)
		}
		if strings.Count(process.Log(), text) < times {
			return fmt.Errorf("no log line has %q", text)
		}
		return nil
	})
}

// Two addresses of each family move between the nodes: a Service's external IP, and one for the nodes' own ports.
var (
	floatingService = lab.ParseIPs("192.0.2.50", "2001:db8::50")
	floatingNode    = lab.ParseIPs("192.0.2.51", "2001:db8::51")
)

const keepalivedConfig = `
global_defs {
	vrrp_version 3
}
vrrp_instance floating {
	interface eth0
	virtual_router_id 1
	priority %d
	advert_int %d
	virtual_ipaddress {
		192.0.2.50
		192.0.2.51
	}
	virtual_ipaddress_excluded {
		2001:db8::50
		2001:db8::51
	}
}
`

func TestNeighbourKeepalived(t *testing.T) {
	neighbourScenario(t, everyMode, func(s *site) trial {
		// Under the policy Local, the pod that answers shows which node has the address.
		web := s.service("web", ready(s.a1, s.b1), asNodePort, externalLocal, func(service *corev1.Service) {
			service.Spec.ExternalIPs = floatingService.Strings()
		})
		s.askSegmentFor(floatingService, floatingNode)
		roots, seconds := map[*lab.Node]chroot{}, 1
		if inGuest { // A master that is starved for three periods would lose its addresses.
			seconds = 4
		}
		for node, priority := range map[*lab.Node]int{s.a: 200, s.b: 100} {
			s.listen(node.Namespace, sshPort)
			roots[node] = s.newChroot(node, debian.Keepalived)
			roots[node].write("etc/keepalived/keepalived.conf", fmt.Sprintf(keepalivedConfig, priority, seconds))
		}
		start := func(node *lab.Node) *lab.Process {
			return roots[node].launch("keepalived", "--vrrp", "--dont-fork", "--log-console", "--no-syslog")
		}
		master := start(s.a)
		start(s.b)

		servesOn := func(pod *lab.Pod, other *lab.Node) {
			s.Helper()
			s.eventually(func() error { return s.holdsFloatingAddresses(pod.Node, other) })
			// kube-proxy looks for new addresses only when it writes, and in mode nftables only when it writes all.
			switch {
			case s.isSluice(pod.Node):
			case s.mode == modeNFTables:
				s.startOn(pod.Node, s.proxies[pod.Node].Options)
			default:
				s.settle()
			}
			s.expectAnswerFrom(pod.Namespace, s.outside, at(floatingService, lab.ServicePort))
			s.expectAnswerFrom(pod.Node.Namespace, s.outside, at(floatingNode, sshPort).over(lab.TCP))
			s.expectAnswerFrom(pod.Namespace, s.outside, at(floatingNode, web.Spec.Ports[0].NodePort))
		}
		return trial{
			flags: []string{"--ipvs-strict-arp", "--nodeport-addresses=192.0.2.0/24,2001:db8::/64"},
			nodes: []*lab.Node{s.a, s.b},
			check: func() {
				servesOn(s.a1, s.b)
				reloads := strings.Count(master.Log(), "Reloading")
				master.Signal(syscall.SIGHUP)
				s.awaitLogOf(master, "Reloading", reloads+2) // The parent, and its child for VRRP.
				servesOn(s.a1, s.b)
				s.must(master.Stop())
				servesOn(s.b1, s.a)
				master = start(s.a)
				servesOn(s.a1, s.b)
			},
			traffic: func(l load) {
				l.connect(s.outside, at(floatingService, lab.ServicePort))
				l.connect(s.outside, at(floatingNode, sshPort).over(lab.TCP))
				l.converse(s.outside, at(floatingNode, web.Spec.Ports[0].NodePort).over(lab.TCP))
			},
		}
	})
}

func (s *site) holdsFloatingAddresses(master, backup *lab.Node) error {
	here, there := s.ip(master, "address show dev eth0"), s.ip(backup, "address show dev eth0")
	for _, ip := range append(floatingService.Strings(), floatingNode.Strings()...) {
		if !strings.Contains(here, ip+"/") || strings.Contains(there, ip+"/") {
			return fmt.Errorf("want %s on %s alone, got:\n%s%s", ip, master.Name, here, there)
		}
	}
	return nil
}
