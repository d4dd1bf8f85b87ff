package e2e

import (
	"testing"

	"github.com/sluice/sluice/test/lab"
)

// kube-proxy's ipvs mode adds its jumps first, and replaces Sluice's rules behind them only later.
func TestOpenConnectionsSurviveTheJumpsOfTheIPVSMode(t *testing.T) {
	iptablesScenario(t, func(w *world) {
		web := w.exposed(ready(w.a1))
		proxy := w.start(ipvsMode)
		var flows []*lab.Flow
		for _, to := range []target{clusterIP(web), balancer} {
			// The kernel chooses that source for an address on kube-ipvs0.
			flows = append(flows, w.openFlows(w.a.Namespace, to.from(to.ips))...)
		}
		w.must(proxy.Stop())
		for _, chain := range []string{"INPUT", "FORWARD"} {
			w.iptables("-I", chain, "-j", "KUBE-PROXY-FIREWALL")
		}
		for _, flow := range flows {
			if result := flow.Ask(); result.Outcome != lab.Served {
				w.Errorf("the flow from %s was %s", result.Client, result)
			}
		}
	})
}
