//go:build kernels

package e2e

import (
	"errors"
	"fmt"
	"io"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	lvs "github.com/cloudflare/ipvs"
	"github.com/cloudflare/ipvs/netmask"
	corev1 "k8s.io/api/core/v1"

	"github.com/sluice/sluice/pkg/report"
	"github.com/sluice/sluice/test/lab"
)

// An ipvsWorld starts with upstream in ipvs mode on node a, under load.
type ipvsWorld struct {
	*world
	flags      []string
	table      lvs.Client
	web, empty *corev1.Service
	connects   load
}

// Other programs' virtual services: one in excludeCIDRs, one on the node's address.
var excluded, keepalived = netip.MustParseAddrPort("198.51.100.1:80"), netip.MustParseAddrPort("192.0.2.10:7777")

func newIPVSWorld(t *testing.T, flags ...string) *ipvsWorld {
	binary, err := sluiceBinary()
	if err != nil {
		t.Fatal(err)
	}
	w := &ipvsWorld{
		world: newWorld(t, binary, lab.NFT),
		flags: append(flags, "--proxy-mode=ipvs", "--ipvs-exclude-cidrs=198.51.100.0/24"),
	}
	_, err = w.a.Run("modprobe", "-a", "ip_vs", "ip_vs_rr", "ip_vs_sh", "dummy")
	w.must(err)
	w.must(w.a.Do(func() (err error) {
		w.table, err = lvs.New()
		return err
	}))
	t.Cleanup(func() { w.table.(io.Closer).Close() })
	w.addForeign(excluded)
	w.web = w.exposed(ready(w.a1, w.b1),
		sourceRanges("192.0.2.0/24", "10.244.0.0/16", "2001:db8::/64", "fd00:10:244::/48"))
	w.empty = w.service("empty", nil, asNodePort)
	w.startUpstream()
	w.connects = w.newLoad()
	for _, from := range w.places() {
		requests := w.requests(w.web)
		w.inTurn(w.connects, "new from "+from.Name, len(requests), func(i int) lab.Result {
			return named(requests[i], from.Ask(requests[i]))
		})
	}
	return w
}

func (w *ipvsWorld) addForeign(at netip.AddrPort) {
	w.must(w.table.CreateService(lvs.Service{
		Address: at.Addr(), Port: at.Port(), Family: lvs.INET, Protocol: lvs.TCP, Scheduler: "rr",
		Netmask: netmask.MaskFrom(32, 32),
	}))
}

func (w *ipvsWorld) startUpstream() {
	w.Helper()
	options := w.upstreamOptions()
	options.Flags = append(slices.Clone(w.flags), "--ipvs-min-sync-period=0")
	w.launch(w.a, options)
	w.awaitReady()
}

func (w *ipvsWorld) startSluice(flags ...string) {
	w.Helper()
	w.launch(w.a, w.options(slices.Concat(w.flags, flags)...))
	w.awaitReady()
}

// awaitReady asks seldom, since that is costly in a guest.
func (w *ipvsWorld) awaitReady() {
	w.Helper()
	w.must(lab.Eventually(w.Context(), guestPatience, func() error {
		time.Sleep(time.Second)
		return w.proxies[w.a].WaitReady(w.Context(), guestPause)
	}))
}

// requests has every frontend of a Service, in both families and protocols.
func (w *ipvsWorld) requests(service *corev1.Service) (all []lab.Request) {
	targets := []target{clusterIP(service), nodePort(w.a, service)}
	if service == w.web {
		targets = append(targets, balancer)
	}
	for _, to := range targets {
		all = append(all, to.requests()...)
	}
	return all
}

func named(request lab.Request, result lab.Result) lab.Result {
	if result.Err != nil {
		result.Err = fmt.Errorf("%s at %s: %w", request, time.Now().Format(time.TimeOnly), result.Err)
	}
	return result
}

// inTurn adds one stream that goes through several requests.
func (w *ipvsWorld) inTurn(l load, name string, count int, ask func(int) lab.Result) {
	turn := 0
	stream := lab.StartTraffic(guestPause, func() lab.Result {
		turn++
		return ask(turn % count)
	})
	l.streams[name] = stream
	w.Cleanup(func() { stream.Stop() })
}

// converseAll opens a flow from every place to every frontend, and keeps using
// them. end asserts that none broke or moved, and closes them.
func (w *ipvsWorld) converseAll(name string) (end func()) {
	w.Helper()
	l, requests := w.newLoad(), w.requests(w.web)
	var all []*lab.Flow
	for _, from := range w.places() {
		flows, backends := make([]*lab.Flow, len(requests)), make([]string, len(requests))
		for i, request := range requests {
			flow, result := from.Open(request)
			w.Cleanup(flow.Close)
			w.must(named(request, result).Err)
			flows[i], backends[i] = flow, result.Backend
		}
		all = append(all, flows...)
		w.inTurn(l, name+" from "+from.Name, len(flows), func(i int) lab.Result {
			result := flows[i].Ask()
			if result.Outcome == lab.Served && result.Backend != backends[i] {
				result.Outcome, result.Err = lab.Failed, fmt.Errorf("moved from %s to %s", backends[i], result.Backend)
			}
			return named(requests[i], result)
		})
	}
	return func() {
		w.Helper()
		l.run() // With the next, a whole turn.
		l.expectOnly(lab.Served)
		for _, flow := range all {
			flow.Close()
		}
	}
}

func (w *ipvsWorld) awaitDrain() report.Drain {
	w.Helper()
	return *w.awaitFullReport("a drain with connections",
		func(s report.Status) bool { return s.Drain != nil && s.Drain.Connections > 0 }).Drain
}

// traces returns a line for each thing of the ipvs mode's that node a has.
func (w *ipvsWorld) traces() lab.Rules {
	w.Helper()
	out, err := w.a.Run("sh", "-c",
		"ip address; ip route show table local; ip -6 route show table local; ipset list -n; iptables-nft-save; "+
			"ip6tables-nft-save")
	w.must(err)
	lines := strings.Split(out, "\n")
	if w.isSluice(w.a) && !w.proxies[w.a].Exited() { // Sluice has its own routes for those addresses.
		lines = slices.DeleteFunc(lines, func(line string) bool { return strings.Contains(line, "metric 2 ") })
	}
	return lab.Rules(lines).
		Matching(`kube-ipvs0|^KUBE-|KUBE-IPVS|KUBE-NODE-PORT|KUBE-LOAD|KUBE-SOURCE|firewall rules|` +
			`^local (10\.(9[6-9]|1..)\.|fd00:10:96|203\.)`)
}

// expectOnlyForeign asserts that all of the ipvs mode is gone, and nothing else.
func (w *ipvsWorld) expectOnlyForeign(want ...netip.AddrPort) {
	w.Helper()
	services, err := w.table.Services()
	w.must(err)
	var got []netip.AddrPort
	for _, s := range services {
		got = append(got, netip.AddrPortFrom(s.Address, s.Port))
	}
	slices.SortFunc(got, netip.AddrPort.Compare)
	if !slices.Equal(got, want) {
		w.Errorf("the virtual services are %v, want %v", got, want)
	}
	if left := w.traces(); len(left) > 0 {
		w.Errorf("left of the ipvs mode:\n%s", left)
	}
}

func (w *ipvsWorld) awaitDrained() {
	w.Helper()
	w.must(lab.Eventually(w.Context(), guestPatience, func() error {
		time.Sleep(time.Second)
		if strings.Contains(w.proxies[w.a].Log(), "IPVS is drained and removed") {
			return nil
		}
		open, err := w.a.ReadProc("thread-self/net/ip_vs_conn")
		return errors.Join(fmt.Errorf("the drain has not ended, with these connections:\n%s", open), err)
	}))
	w.awaitFullReport("no drain", func(s report.Status) bool { return s.Drain == nil && len(s.Leftovers) == 0 })
}

// expectChangesFollowed fails if an old rule steers a connection, or refuses one.
func (w *ipvsWorld) expectChangesFollowed() {
	w.Helper()
	w.setEndpoints(w.web, w.a2.Endpoint)
	w.setEndpoints(w.empty, w.a2.Endpoint)
	for _, request := range slices.Concat(w.requests(w.web), w.requests(w.empty)) {
		for _, from := range w.places() {
			w.must(lab.Eventually(w.Context(), guestPatience, func() error {
				if result := from.Ask(request); result.Backend != w.a2.Name {
					return fmt.Errorf("%s to %s was %s", from.Name, request, result)
				}
				return nil
			}))
		}
	}
}

func TestGuestIPVSDrainAndRollback(t *testing.T) {
	w := newIPVSWorld(t)
	// Short, so that the load's own flows end soon. Those in use are renewed.
	w.must(w.table.SetConfig(lvs.Config{UDPTimeout: 40}))
	endOld := w.converseAll("opened before the swap")

	w.startSluice()
	first := w.awaitDrain()
	w.awaitFullReport("the idle Service's two addresses gone", func(s report.Status) bool {
		return s.Drain.Addresses <= 4
	})
	closed := lab.Request{To: clusterIP(w.web).ips.Port(lab.IPv4, w.web.Spec.Ports[0].NodePort), Timeout: guestAnswer}
	if result := w.client.Ask(closed); result.Outcome != lab.Refused {
		t.Errorf("a NodePort on an address of kube-ipvs0 was %s", result)
	}
	w.startSluice()
	if again := w.awaitDrain(); !again.Since.Equal(first.Since) {
		t.Errorf("a restart moved the start of the drain from %v to %v", first.Since, again.Since)
	}

	t.Log("back and forth, in the middle of the drain")
	w.startUpstream()
	w.connects.run()
	w.must(w.proxies[w.a].Stop())
	w.addForeign(keepalived)
	w.startSluice()
	if again := w.awaitDrain(); !again.Since.After(first.Since) {
		t.Errorf("a new drain counts from %v, as the one before", again.Since)
	}

	t.Log("to the end of the drain")
	endNew := w.converseAll("opened during the drain")
	endOld()
	w.awaitDrained()
	w.expectOnlyForeign(keepalived, excluded)

	t.Log("rollback")
	w.startUpstream()
	endNew()
	w.connects.expectOnly(lab.Served)
	w.expectChangesFollowed()

	w.must(w.proxies[w.a].Stop())
	_, err := w.a.Run(w.binary, append(w.flags, "--cleanup")...)
	w.must(err)
	w.expectOnlyForeign(excluded) // kube-proxy has removed the other.
	w.expectRulesIn()
}

func TestGuestIPVSToNFTables(t *testing.T) {
	w := newIPVSWorld(t, "--ipvs-scheduler=sh")
	moving := w.service("moving", ready(w.a2))
	w.settle()
	datagrams := lab.Request{Protocol: lab.UDP, To: clusterIP(moving).ips.Port(lab.IPv4, lab.ServicePort)}
	leaving, result := w.client.Open(datagrams)
	defer leaving.Close()
	w.must(result.Err)
	datagrams.To = clusterIP(w.web).ips.Port(lab.IPv4, lab.ServicePort)
	overdue, result := w.client.Open(datagrams)
	defer overdue.Close()
	w.must(result.Err)
	endOld := w.converseAll("opened before the swap")

	w.iptables("-P", "FORWARD", "DROP") // As Docker does. The accept rules must come before the translation.
	w.startSluice("--dataplane=nftables")
	w.awaitDrain()
	w.expectRulesIn(inNFTables)
	w.setEndpoints(moving, w.b2.Endpoint)
	w.awaitFlow(leaving, w.b2)
	endOld()

	t.Log("past the limit, and onto the plane from which a rollback has no gap")
	endNew := w.converseAll("opened during the drain")
	w.startSluice("--ipvs-drain-limit=1s", "--dataplane=iptables")
	w.awaitDrained()
	w.expectOnlyForeign(excluded)
	w.awaitFlow(overdue, w.a1, w.b1)

	w.startUpstream()
	endNew()
	w.connects.expectOnly(lab.Served)

	t.Log("straight back from nftables")
	w.startSluice("--dataplane=nftables")
	w.startUpstream()
	w.expectChangesFollowed()
}

func (w *ipvsWorld) awaitFlow(flow *lab.Flow, pods ...*lab.Pod) {
	w.Helper()
	w.eventually(func() error {
		result := flow.Ask()
		if !slices.ContainsFunc(pods, func(pod *lab.Pod) bool { return pod.Name == result.Backend }) {
			return fmt.Errorf("the flow is %s", result)
		}
		return nil
	})
}
