package e2e

import (
	"fmt"
	"math"
	"net/netip"
	"slices"

	"github.com/sluice/sluice/test/lab"
)

// explained is the part of "sluice explain -o json" that packets can confirm.
type explained struct {
	Verdict   string
	Notes     []string
	Endpoints []explainedEndpoint
	LeftOut   []struct {
		Address netip.AddrPort
		Reason  string
	}
}

type explainedEndpoint struct {
	Address    netip.AddrPort
	Share      float64
	Masquerade bool
}

func explain(proxy *lab.Proxy, request lab.Request, from netip.Addr) (explained, error) {
	answer, err := lab.Query[struct{ Frontends []explained }](proxy, "explain", request.String(), "--from",
		from.String())
	if err != nil {
		return explained{}, err
	}
	if len(answer.Frontends) != 1 {
		return explained{}, fmt.Errorf("explain names %d frontends, want 1", len(answer.Frontends))
	}
	return answer.Frontends[0], nil
}

// checkExplanation compares explain's answer with one result per endpoint reached.
func checkExplanation(proxy *lab.Proxy, request lab.Request, verdict string, results []lab.Result) error {
	got, err := explain(proxy, request, results[0].Client.Addr())
	if err != nil {
		return err
	}
	return got.confirm(proxy.Node, verdict, results)
}

func (got explained) confirm(node *lab.Node, verdict string, results []lab.Result) error {
	if got.Verdict != verdict {
		return fmt.Errorf("explain says %q, want %q", got.Verdict, verdict)
	}
	if results[0].Outcome != lab.Served {
		return nil
	}
	if len(got.Endpoints) != len(results) {
		return fmt.Errorf("explain names the endpoints %+v, but packets were %v", got.Endpoints, results)
	}
	for _, result := range results {
		i := slices.IndexFunc(got.Endpoints, func(e explainedEndpoint) bool { return e.Address == result.Endpoint })
		if i < 0 {
			return fmt.Errorf("explain names the endpoints %+v, but a packet was %s", got.Endpoints, result)
		}
		source := result.Client.Addr()
		if got.Endpoints[i].Masquerade {
			source = masqueradeAddress(node, result.Endpoint.Addr())
		}
		if result.Source != source {
			return fmt.Errorf("explain says %+v, but a packet from %s was %s", got.Endpoints[i], result.Client.Addr(),
				result)
		}
	}
	return nil
}

// expectLeftOut asserts why Sluice says that a client gets no connection to a pod.
func (w *world) expectLeftOut(from *lab.Namespace, to target, pod *lab.Pod, reason string) {
	w.Helper()
	if !w.isSluice(w.a) {
		return
	}
	request := to.only(lab.IPv4).requests()[0]
	got, err := explain(w.proxies[w.a], request, from.IPs[lab.IPv4])
	w.must(err)
	for _, left := range got.LeftOut {
		if left.Address.Addr() == pod.IPs[lab.IPv4] && left.Reason == reason {
			return
		}
	}
	w.Errorf("explain %s leaves out %+v, want %s as %q", request, got.LeftOut, pod.Name, reason)
}

// checkEvenShares fails unless explain gives that many endpoints equal shares.
func (w *world) checkEvenShares(to target, endpoints int) error {
	if !w.isSluice(w.a) {
		return nil
	}
	got, err := explain(w.proxies[w.a], to.requests()[0], w.client.IPs[lab.IPv4])
	uneven := func(e explainedEndpoint) bool { return math.Abs(e.Share*float64(endpoints)-1) > 0.001 }
	if err == nil && (len(got.Endpoints) != endpoints || slices.ContainsFunc(got.Endpoints, uneven)) {
		return fmt.Errorf("explain names %+v, want %d endpoints with equal shares", got.Endpoints, endpoints)
	}
	return err
}
