package e2e

import (
	"fmt"
	"net"
	"net/netip"
	"net/url"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/net/dns/dnsmessage"
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/sluice/sluice/test/lab"
)

// apiAddress is where this world's proxies reach the API server.
func (w *world) apiAddress() netip.AddrPort {
	w.Helper()
	config, err := clientcmd.BuildConfigFromFlags("", w.view.Kubeconfig)
	w.must(err)
	server, err := url.Parse(config.Host)
	w.must(err)
	return netip.MustParseAddrPort(server.Host)
}

// reachingAPIAt returns the options of a proxy that knows the API server by another address or name.
func (w *world) reachingAPIAt(address string) lab.ProxyOptions {
	w.Helper()
	config, err := clientcmd.LoadFromFile(w.view.Kubeconfig)
	w.must(err)
	for _, cluster := range config.Clusters {
		cluster.Server, cluster.TLSServerName = "https://"+address, lab.APIAddress.String()
	}
	options := w.options()
	options.Kubeconfig = filepath.Join(w.TempDir(), "kubeconfig")
	w.must(clientcmd.WriteToFile(*config, options.Kubeconfig))
	return options
}

// on gives a Service an address as its externalIP, with that port.
func on(address netip.AddrPort) edit {
	return func(s *corev1.Service) {
		s.Spec.ExternalIPs = []string{address.Addr().String()}
		for i := range s.Spec.Ports {
			s.Spec.Ports[i].Port = int32(address.Port())
		}
	}
}

func TestNoServiceKeepsSluiceFromTheAPIServer(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		api := w.apiAddress()
		connect := lab.Request{To: api}
		reaches := func() error {
			return w.a.Do(func() error {
				conn, err := net.DialTimeout("tcp", api.String(), patience)
				if err == nil {
					conn.Close()
				}
				return err
			})
		}
		squatter := w.service("squatter", nil, on(api))
		w.start()
		w.must(reaches()) // As the kubelet would.

		// Each restart meets the rules of the run before.
		w.setEndpoints(squatter, w.b1.Endpoint)
		w.settle()
		if result := w.a.Ask(connect); result.Backend != w.b1.Name {
			w.Fatalf("the Service has not taken the address: %s", result)
		}
		w.start()

		w.update(squatter, func(s *corev1.Service) {
			s.Spec.Type, s.Spec.LoadBalancerSourceRanges = corev1.ServiceTypeLoadBalancer, []string{"203.0.113.0/24"}
		})
		w.setIngress(squatter, corev1.LoadBalancerIngress{IP: api.Addr().String()})
		for outcome, members := range map[lab.Outcome][]member{lab.Lost: ready(w.b1), lab.Refused: nil} {
			w.setEndpoints(squatter, members...)
			w.settle()
			if result := w.a.Ask(connect); result.Outcome != outcome {
				w.Fatalf("the node's connection was %s, want %s", result, outcome)
			}
			w.start()
		}

		w.remove(squatter)
		w.settle()
		w.must(reaches())
	})
}

// In the ipvs mode a Service's address is local by a route, which no connection gets past.
func TestNoLocalRouteKeepsSluiceFromTheAPIServer(t *testing.T) {
	modeScenario(t, ipvsMode, func(w modeWorld) {
		const router = "198.18.0.77"
		api := lab.APIAddress.String()
		w.run()
		neighbour := strings.Fields(w.ip(w.a, "neigh show dev api0"))
		w.ip(w.a, "neigh add "+router+" dev api0 lladdr "+neighbour[slices.Index(neighbour, "lladdr")+1])
		w.ip(w.a, "route replace "+api+" via "+router+" dev api0 onlink")
		w.service("squatter", nil, func(s *corev1.Service) {
			s.Spec.ExternalIPs = []string{api, router, "203.0.113.9"}
		})

		// A run that had never dialled the address has left a route to it.
		w.must(w.proxies[w.a].Stop())
		w.ip(w.a, "route add local "+api+" dev lo table local proto 83 metric 2")
		w.run()
		w.expectLocalRoutes(3) // The ClusterIPs, and the address that is nobody's.
	})
}

// serveName answers every question for an IPv4 address with the API server's.
func (w *world) serveName(ns *lab.Namespace, address netip.AddrPort) {
	var conn net.PacketConn
	w.must(ns.Do(func() (err error) {
		conn, err = net.ListenPacket("udp", address.String())
		return err
	}))
	w.Cleanup(func() { conn.Close() })
	go func() {
		for buffer := make([]byte, 1500); ; {
			n, client, err := conn.ReadFrom(buffer)
			if err != nil {
				return
			}
			var m dnsmessage.Message
			if m.Unpack(buffer[:n]) != nil || len(m.Questions) != 1 {
				continue
			}
			m.Response, m.RecursionAvailable = true, true
			if q := m.Questions[0]; q.Type == dnsmessage.TypeA {
				m.Answers = []dnsmessage.Resource{{
					Header: dnsmessage.ResourceHeader{Name: q.Name, Class: q.Class},
					Body:   &dnsmessage.AResource{A: lab.APIAddress.As4()},
				}}
			}
			answer, _ := m.Pack()
			_, _ = conn.WriteTo(answer, client)
		}
	}()
}

func TestNoServiceKeepsSluiceFromTheNameServer(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		api, dns := w.apiAddress(), w.outside.IPs.Port(lab.IPv4, 53)
		w.serveName(w.outside, dns)
		resolvConf := filepath.Join(w.TempDir(), "resolv.conf")
		w.save(resolvConf, fmt.Sprintf("nameserver %s\noptions timeout:1 attempts:1\n", dns.Addr()))
		options := w.reachingAPIAt(fmt.Sprint("api.sluice.test:", api.Port()))
		options.Launcher = []string{
			"unshare", "--mount", "sh", "-ec", `mount --bind "$0" /etc/resolv.conf; exec "$@"`, resolvConf,
		}

		// A proxy that needs no name server leaves rules that refuse it.
		w.service("dns", nil, on(dns))
		w.service("api", ready(w.b1), on(api))
		w.start()
		w.expect(w.client, at(lab.IPs{lab.IPv4: dns.Addr()}, 53), refused)
		w.startOn(w.a, options)
		w.awaitLog("Reached the API server only past the node's rules")
		w.settle()
	})
}

func TestAnAPIServerBehindAService(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		api := w.apiAddress()
		front := w.bareService("front", on(balancerIPs.Port(lab.IPv4, 443)))
		slice := lab.Slice(front, lab.IPv4)
		for i := range slice.Ports {
			slice.Ports[i].Port = new(int32(api.Port()))
		}
		slice.Endpoints = []discoveryv1.Endpoint{{Addresses: []string{api.Addr().String()}}}
		w.putSlice(slice)
		w.start()

		for _, ips := range []lab.IPs{balancerIPs, clusterIP(front).ips} {
			w.startOn(w.a, w.reachingAPIAt(ips.Port(lab.IPv4, 443).String()))
			w.settle()
		}

		// The last API server to stop takes its endpoint away.
		w.setEndpoints(front)
		w.settle()
		w.startOn(w.a, w.proxies[w.a].Options)

		w.setEndpoints(front, w.b1.Endpoint)
		w.settle()
		w.view.Disconnect()
		w.awaitLog("going on through another")
		w.settle()
		w.startOn(w.a, w.proxies[w.a].Options)
	})
}

// A real ServiceCIDR would give addresses to the other worlds, so its rule is written here, as a release wrote it.
func TestTheRuleOfAServiceCIDRDoesNotKeepSluiceFromTheAPIServer(t *testing.T) {
	backendScenario(t, lab.NFTables, func(w *world) {
		w.service("web", ready(w.b1))
		w.must(w.start("--proxy-mode=nftables").Stop())
		rule := fmt.Sprintf("add rule ip kube-proxy cluster-ips-check ip daddr %s/24 drop", lab.APIAddress)
		_, err := w.a.Run("nft", rule)
		w.must(err)
		w.start("--proxy-mode=nftables")
		w.awaitLog("Reached the API server only past the node's rules")
	})
}
