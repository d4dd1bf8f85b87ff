package e2e

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	discoveryv1 "k8s.io/api/discovery/v1"

	"github.com/sluice/sluice/test/debian"
	"github.com/sluice/sluice/test/lab"
)

// The real bridge and portmap plugins set up one pod before Sluice starts and
// one after. They use iptables 1.8.7, as many plugins' images do.
func TestBesideTheBridgeAndPortmapPlugins(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		early := w.addCNIPod("early", 2)
		pluginRules := w.cniRules()
		web, _ := w.everyKindOfService()
		w.setEndpoints(web, early.endpoint)
		w.start()
		if diff := cmp.Diff(pluginRules, w.cniRules()); diff != "" {
			w.Errorf("the plugins' rules changed (-before +after):\n%s", diff)
		}
		late := w.addCNIPod("late", 3)

		for _, pod := range []*cniPod{early, late} {
			w.setEndpoints(web, pod.endpoint)
			w.settle()
			w.expectAnswerFrom(pod.Namespace, w.outside, at(w.a.IPs, pod.hostPort))
			w.expectAnswerFrom(pod.Namespace, w.outside, nodePort(w.a, web))
			w.expectAnswerFrom(pod.Namespace, w.client, clusterIP(web))
			w.expectAnswerFrom(pod.Namespace, pod.Namespace, clusterIP(web))
		}
		w.setEndpoints(web, w.b1.Endpoint)
		w.settle()
		w.expectAnswerFrom(w.b1.Namespace, late.Namespace, clusterIP(web))

		late.call("DEL", "portmap")
		late.call("DEL", "bridge")
		w.expect(w.outside, at(w.a.IPs, late.hostPort), closedPort)
		w.expect(w.outside, nodePort(w.a, web), masqueradedTo(w.b1))
		w.expectSeries("sluice_repairs_total", 0)

		w.must(w.proxies[w.a].Stop())
		_, err := w.a.Run(w.binary, "--cleanup")
		w.must(err)
		w.expectAnswerFrom(early.Namespace, w.outside, at(w.a.IPs, early.hostPort))
	})
}

// expectAnswerFrom is expect for paths on which another program masquerades.
func (w *world) expectAnswerFrom(pod, from *lab.Namespace, to target) {
	w.Helper()
	for _, request := range to.requests() {
		// A new bridge and its first look-up of a neighbour may lose a packet.
		w.eventually(func() error {
			if result := from.Ask(request); result.Backend != pod.Name {
				return fmt.Errorf("%s to %s was %s, want %s", from.Name, request, result, pod.Name)
			}
			return nil
		})
	}
}

func (w *world) cniRules() lab.Rules {
	w.Helper()
	rules := append(w.rules(lab.IPv4, "nat"), w.rules(lab.IPv6, "nat")...).Matching("CNI-")
	if len(rules) == 0 {
		w.Fatal("the plugins wrote no rule")
	}
	return rules
}

// A cniPod is a backend on node a's bridge cni0, with a hostPort.
type cniPod struct {
	*lab.Namespace
	w        *world
	hostPort int32
	// env tells the plugins about the pod, and result is the bridge plugin's answer.
	env    []string
	result json.RawMessage
}

func (w *world) addCNIPod(name string, number int32) *cniPod {
	w.Helper()
	ns, err := lab.NewNamespace(name)
	w.must(err)
	w.Cleanup(ns.Close)
	ns.IPs = lab.ParseIPs(fmt.Sprint("10.244.200.", number), fmt.Sprint("fd00:10:244:200::", number))
	server, err := ns.Serve(lab.TargetPort)
	w.must(err)
	w.Cleanup(server.Close)
	var handle *os.File
	w.must(ns.Do(func() (err error) {
		handle, err = os.Open("/proc/thread-self/ns/net")
		return err
	}))
	w.Cleanup(func() { handle.Close() })

	tools := w.TempDir()
	for family, plain := range map[lab.Family]string{lab.IPv4: "iptables", lab.IPv6: "ip6tables"} {
		w.must(os.Symlink(w.toolsOf(debian.Bullseye).Program(w.backend.Tool(family, "")), filepath.Join(tools, plain)))
	}
	pod := &cniPod{Namespace: ns, w: w, hostPort: 9000 + number, result: []byte("null"), env: []string{
		"PATH=" + tools, "CNI_PATH=" + w.cniPlugins(), "CNI_CONTAINERID=" + name, "CNI_IFNAME=eth0",
		fmt.Sprintf("CNI_NETNS=/proc/%d/fd/%d", os.Getpid(), handle.Fd()),
	}}
	pod.result = []byte(pod.call("ADD", "bridge"))
	pod.call("ADD", "portmap")
	return pod
}

func (w *world) cniPlugins() string {
	w.Helper()
	bundle, err := debian.Neighbours()
	w.must(err)
	return filepath.Join(bundle.Root(), "usr/lib/cni")
}

// cniConfig serves both plugins: each ignores the other's keys.
const cniConfig = `{"cniVersion": "1.0.0", "name": "pods", "type": %q, "prevResult": %s,
"bridge": "cni0", "isGateway": true, "ipMasq": true, "hairpinMode": true,
"ipam": {"type": "static", "routes": [{"dst": "0.0.0.0/0"}, {"dst": "::/0"}], "addresses": [
	{"address": %q, "gateway": "10.244.200.1"}, {"address": %q, "gateway": "fd00:10:244:200::1"}]},
"runtimeConfig": {"portMappings": [
	{"hostPort": %d, "containerPort": %d, "protocol": "tcp"},
	{"hostPort": %[5]d, "containerPort": %[6]d, "protocol": "udp"}]}}`

// call runs a plugin as a container runtime would.
func (p *cniPod) call(command, plugin string) string {
	p.w.Helper()
	cmd := p.w.a.Command(filepath.Join(p.w.cniPlugins(), plugin))
	cmd.Env = append(append(cmd.Env, p.env...), "CNI_COMMAND="+command)
	cmd.Stdin = strings.NewReader(fmt.Sprintf(cniConfig, plugin, p.result,
		netip.PrefixFrom(p.IPs[lab.IPv4], 24), netip.PrefixFrom(p.IPs[lab.IPv6], 64), p.hostPort, lab.TargetPort))
	out, err := p.w.a.Output(cmd)
	if err != nil {
		p.w.Fatalf("%s of %s: %v\n%s", command, p.Name, err, out)
	}
	return out
}

func (p *cniPod) endpoint(family lab.Family) discoveryv1.Endpoint {
	return (&lab.Pod{Namespace: p.Namespace, Node: p.w.a}).Endpoint(family)
}
