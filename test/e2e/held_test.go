package e2e

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/http"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/sluice/sluice/test/lab"
)

var networks = []string{"tcp4", "tcp6", "udp4", "udp6"}

// socketsPerPort is one for all of IPv4, and one for each of the node's two IPv6
// addresses, since ::1 must refuse.
const socketsPerPort = 3

// checkHeld returns an error unless a port is taken, or free, in all networks.
func (w *world) checkHeld(port int32, want bool) error {
	for _, network := range networks {
		err := w.a.TryBind(network, port)
		held := errors.Is(err, syscall.EADDRINUSE)
		if held != want || err != nil && !held {
			return fmt.Errorf("binding %s port %d: want held=%t, got %w", network, port, want,
				cmp.Or(err, errors.New("success")))
		}
	}
	return nil
}

// bypassRules lets connections from outside reach the node's own sockets.
func (w *world) bypassRules(port int32) {
	w.Helper()
	w.iptables("-t", "raw", "-A", "PREROUTING", "-p", "tcp", "--dport", fmt.Sprint(port), "-j", "CT", "--notrack")
}

func TestNodePortsAreHeld(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		served, empty := w.service("served", ready(w.b1), asNodePort), w.service("empty", nil, asNodePort)
		for _, run := range []struct {
			flags []string
			held  bool
		}{{nil, true}, {[]string{"--nodeport-hold=reserve"}, true}, {[]string{"--nodeport-hold=off"}, false}} {
			w.start(run.flags...)
			w.must(w.checkHeld(nodePort(w.a, served).port, run.held))
			w.must(w.checkHeld(nodePort(w.a, empty).port, run.held))
			w.expect(w.outside, nodePort(w.a, served), masqueradedTo(w.b1))
			w.expect(w.outside, nodePort(w.a, empty), refused)
		}
	})
}

func TestOutgoingConnectionsLeaveHeldPortsAlone(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		port := nodePort(w.a, w.service("web", ready(w.b1), asNodePort)).port
		w.start()
		w.must(w.a.Sysctl(fmt.Sprintf("net/ipv4/ip_local_port_range=%d %[1]d", port)))
		for _, request := range at(w.b1.IPs, lab.TargetPort).requests() {
			err := w.a.Do(func() error {
				conn, err := net.Dial(strings.ToLower(string(request.Protocol)), request.To.String())
				if err != nil {
					return err
				}
				return conn.Close()
			})
			if !errors.Is(err, syscall.EADDRNOTAVAIL) && !errors.Is(err, syscall.EAGAIN) {
				w.Errorf("with only the NodePort to choose from, connecting to %s gave %v, want no port to be free",
					request, err)
			}
		}
	})
}

func TestAConnectionThatReachesAHeldPortIsClosed(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		port := nodePort(w.a, w.service("web", ready(w.b1), asNodePort)).over(lab.TCP)
		w.bypassRules(port.port)
		w.start()
		w.settle()
		baseline := w.usage()

		w.must(tally(burst(w.outside, port.only(lab.IPv4), 500)).Only(lab.Closed))
		w.awaitNoConnections(port.port)
		w.awaitUsage(baseline)
		w.awaitReport("hits on the NodePort", func(s reported) bool {
			return len(s.Ports.Hit) == 1 && s.Ports.Hit[0].Port == port.port && s.Ports.Hit[0].Hits == 500
		})

		w.start("--nodeport-hold=reserve")
		w.settle()
		w.must(tally(burst(w.outside, port, 10)).Only(lab.Refused))
	})
}

func TestABusyPortIsServedAndLeftToItsProgram(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		web := w.service("web", ready(w.b1), asNodePort)
		port := nodePort(w.a, web)
		other, err := w.a.Bind("tcp4", port.port)
		w.must(err)
		w.start()
		w.expect(w.outside, port, masqueradedTo(w.b1))
		w.awaitLog("leaving it to the program that has it")
		w.awaitReport("the TCP NodePort as busy", func(s reported) bool {
			return len(s.Ports.Busy) == 1 && s.Ports.Busy[0].Port == port.port && s.Ports.Busy[0].Protocol == "TCP"
		})

		w.must(other.Close()) // It restarts.
		w.awaitChecks(3)
		w.must(w.a.TryBind("tcp4", port.port))
	})
}

func TestUnderADescriptorLimitWhatFitsIsHeld(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		first := w.service("first", ready(w.b1), asNodePort)
		options := w.options()
		options.Launcher = []string{"prlimit", "--nofile=1024:1024"}
		proxy := w.startOn(w.a, options)

		// Each port is two protocols in two families: 1,200 sockets.
		many := w.service("many", ready(w.b2), asNodePort, func(s *corev1.Service) {
			for i := range int32(300) {
				for _, port := range s.Spec.Ports[:2] {
					port.Name = fmt.Sprint(port.Name, i)
					port.Port = 1000 + i
					port.TargetPort = intstr.FromInt32(lab.TargetPort)
					s.Spec.Ports = append(s.Spec.Ports, port)
				}
			}
		})
		w.setEndpoints(first, w.a1.Endpoint)
		w.settle()

		w.expect(w.outside, nodePort(w.a, first), masqueradedTo(w.a1))
		w.expect(w.outside, at(w.a.IPs, many.Spec.Ports[601].NodePort), masqueradedTo(w.b2))
		if got := w.usage().descriptors; got < 700 {
			w.Errorf("the proxy uses only %d of 1024 descriptors", got)
		}
		w.bypassRules(nodePort(w.a, first).port)
		w.must(tally(burst(w.outside, nodePort(w.a, first).only(lab.IPv4).over(lab.TCP), 200)).Only(lab.Closed))

		w.view.Cut() // New watches need new descriptors.
		w.view.Resume()
		w.settle()
		if got := strings.Count(proxy.Log(), "Too few file descriptors"); got != 1 {
			w.Errorf("the limit was reported %d times, want once", got)
		}
	})
}

// The kernel's share of the cost is in pkg/nodeport's benchmark: only an idle
// machine can show it.
func TestTheWholeDefaultRangeIsHeldCheaply(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		const first, last = 30000, 32767
		all := lab.Service("default", "all", corev1.ServiceTypeNodePort)
		all.Spec.ClusterIP, all.Spec.ClusterIPs = "10.96.0.50", []string{"10.96.0.50", "fd00:10:96::50"}
		for port := int32(first); port <= last; port++ {
			all.Spec.Ports = append(all.Spec.Ports,
				corev1.ServicePort{Name: fmt.Sprint("p", port), Port: port, NodePort: port})
		}
		path := filepath.Join(w.TempDir(), "all.yaml")
		w.save(path, w.documents(w.a.Object(), all))
		megabytes := func(mode string) float64 {
			w.startOnManifests(path, "--profiling", "--nodeport-hold="+mode)
			w.must(w.a.ExpectStatus(lab.MetricsURL+"/debug/pprof/heap?gc=1", http.StatusOK))
			metrics := w.metrics()
			return (metrics.Sum("go_memstats_heap_inuse_bytes") + metrics.Sum("go_memstats_stack_inuse_bytes")) / 1e6
		}

		if without, with := megabytes("off"), megabytes("accept-close"); without == 0 || with-without > 15 {
			w.Errorf("the proxy uses %.1f MB with the ports held, and %.1f MB without", with, without)
		}
		listeners, err := w.a.Run("ss", "-Htln", fmt.Sprintf("sport >= :%d and sport <= :%d", first, last))
		w.must(err)
		if got, want := strings.Count(listeners, "\n"), socketsPerPort*(last-first+1); got != want {
			w.Errorf("%d sockets listen, want %d", got, want)
		}
		w.expect(w.outside, at(w.a.IPs, last).over(lab.TCP), refused)
	})
}
