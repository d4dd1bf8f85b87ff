//go:build kind

package kind

import (
	"sync"
	"testing"
	"time"
)

// cutOffANode must be the last step: the worker then takes a while to catch up with the API server.
func (c *cluster) cutOffANode(t *testing.T) {
	const dns, web = "dns://10.96.0.110:53", "http://10.96.0.110:80"
	kubectl(t, "apply", "-f", "testdata/site.yaml")
	from, pods := c.controlPlane.pod, podsOf(t, "web")
	for _, target := range []string{dns, web} {
		from.await(t, target)
		eventually(t, func() error { return from.send(t, many, target).servedBy(pods...) })
	}
	survivor := podOn(t, c.controlPlane, "default", "app=web")
	rule := func(verb string) {
		run(t, "docker", "exec", c.worker.name, "iptables", "-t", "raw", verb, "PREROUTING", "-i", "eth0", "-j", "DROP")
	}

	// The long time-out is for a request that is under way at the cut, and ends once that is over.
	stopWeb := flow{from, []string{"-timeout=" + patience.String(), "-overlap", web}}.start(t)
	stopDNS := flow{from, []string{"-timeout=1s", "-overlap", dns}}.start(t)
	rule("-I")
	cut, mend := time.Now(), sync.OnceFunc(func() { rule("-D") })
	defer mend()
	eventually(t, func() error { return from.send(t, many, "-overlap", "-timeout=1s", dns, web).servedBy(survivor) })
	t.Logf("the dead pod was out within %v", time.Since(cut).Round(time.Second))
	// Kubernetes takes most of a minute, so this is Sluice's doing.
	must(t, contains(plugin(t, 1, "nodes"), "1 node cannot reach the pods of "+c.worker.name))
	mend()
	eventually(t, func() error { return from.send(t, many, dns, web).servedBy(pods...) })

	lookups := stopDNS()[dns]
	t.Logf("%d of %d lookups had to be repeated", len(lookups.losses), lookups.sent)
	must(t, stopWeb()[web].noLoss())
}
