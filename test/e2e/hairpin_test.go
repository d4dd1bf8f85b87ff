package e2e

import (
	"fmt"
	"net/netip"
	"testing"

	"github.com/sluice/sluice/test/lab"
)

// lacking returns options under which iptables does not know a match.
func (w *world) lacking(match string) lab.ProxyOptions {
	w.Helper()
	options := w.options()
	options.PathFirst = w.TempDir()
	w.wrapBoth(options.PathFirst, fmt.Sprintf(`sed 's/-m %s /-m nosuchmatch /' | "$real" "$@"; exit`, match))
	return options
}

// expectHairpins starts a proxy that believes itself to be on node b, on a node
// that forwards nothing unless a rule says so.
func (w *world) expectHairpins(options lab.ProxyOptions) {
	w.Helper()
	local, remote := w.service("local", ready(w.a1)), w.service("remote", ready(w.b1), affinity(3600))
	for family, ip := range clusterIP(remote).ips {
		w.must(w.b.Route(netip.PrefixFrom(ip, ip.BitLen()), w.a.IPs[family]))
	}
	policy := w.backend != lab.NFTables // No table of nftables can undo another's drop.
	if policy {
		w.iptables("-P", "FORWARD", "DROP")
	}
	w.startOn(w.a, options)

	w.expect(w.a1.Namespace, clusterIP(local), masqueradedTo(w.a1))
	w.expect(w.b1.Namespace, clusterIP(remote), masqueradedTo(w.b1))
	for _, request := range clusterIP(local).over(lab.UDP).requests() {
		request.Timeout = loadPause * 20
		if policy && w.client.Ask(request).Outcome != lab.Lost {
			w.Errorf("%s is no hairpin, but passed the policy", request)
		}
	}
}

func TestHairpinOfAPodOnAnotherNode(t *testing.T) {
	scenario(t, func(w *world) { w.expectHairpins(w.options()) })
}

func TestHairpinUnderAnotherNodesName(t *testing.T) {
	scenario(t, func(w *world) { w.expectHairpins(w.options("--hostname-override=" + w.b.Name)) })
}

func TestHairpinWithoutTheBPFMatch(t *testing.T) {
	iptablesScenario(t, func(w *world) {
		web := w.service("web", ready(w.a1, w.a2, w.b1))
		w.expectHairpins(w.lacking("bpf"))
		w.awaitLog(`lacks an iptables extension.*bpf`)

		w.iptables("-P", "FORWARD", "ACCEPT")
		w.expect(w.a1.Namespace, clusterIP(web), masqueradedTo(w.a1).and(servedBy(w.a2, w.b1)))
		w.setEndpoints(web, ready(w.a1, w.b1)...)
		w.settle()
		w.expect(w.a1.Namespace, clusterIP(web), masqueradedTo(w.a1).and(servedBy(w.b1)))
	})
}

// Such a packet too has been translated, and has equal source and destination.
func TestAnotherProgramsRedirectKeepsItsSource(t *testing.T) {
	scenario(t, func(w *world) {
		server, err := w.a.Serve(lab.TargetPort)
		w.must(err)
		w.Cleanup(server.Close)
		w.iptables("-t", "nat", "-A", "OUTPUT", "-p", "tcp", "--dport", "7", "-j", "REDIRECT", "--to-ports",
			fmt.Sprint(lab.TargetPort))
		w.start()

		for _, request := range at(lab.ParseIPs("127.0.0.1", "::1"), 7).over(lab.TCP).requests() {
			if got := w.a.Ask(request); got.Source != request.To.Addr() {
				w.Errorf("%s was %s", request, got)
			}
		}
	})
}
