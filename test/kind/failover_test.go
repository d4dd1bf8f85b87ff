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

	stopDNS := sync.OnceValue(flow{from, []string{"-timeout=1s", "-overlap", dns}}.start(t))
	defer stopDNS()
	rule("-I")
	cut, mend := time.Now(), sync.OnceFunc(func() { rule("-D") })
	defer mend()
	// Kubernetes takes most of a minute to notice, so within this time-out it is Sluice's doing.
	pages := from.send(t, "-count=60", "-interval=50ms", "-overlap", "-timeout=30s", web)
	must(t, pages.servedBy(survivor))
	t.Logf("all %d HTTP requests of the first 3 s were answered within %v of the cut", pages.sent,
		tenths(time.Since(cut)))
	eventually(t, func() error { return from.send(t, many, "-overlap", "-timeout=1s", dns).servedBy(survivor) })
	must(t, contains(plugin(t, 1, "nodes"), "1 node cannot reach the pods of "+c.worker.name))

	mend()
	mended := time.Now()
	eventually(t, func() error { return from.send(t, many, dns, web).servedBy(pods...) })
	t.Logf("the cut lasted %v, and the pod was back %v later", tenths(mended.Sub(cut)), tenths(time.Since(mended)))
	lookups := stopDNS()[dns]
	t.Logf("%d of %d lookups were lost; the last timed out, after 1 s, %v into the cut", len(lookups.losses),
		lookups.sent, tenths(lookups.lastLoss.Sub(cut)))
}

func tenths(d time.Duration) time.Duration { return d.Round(time.Second / 10) }
