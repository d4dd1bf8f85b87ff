package e2e

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/sluice/sluice/test/lab"
)

func TestARejectedServiceKeepsItsLastGoodRules(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		bad, good := w.service("bad", ready(w.b1, w.b2)), w.service("good", ready(w.b1))
		poison := w.newPoison(leadingTo(w.a2))
		w.startWrapped(poison.dir, oftenCompare)

		poison.on()
		w.setEndpoints(bad, ready(w.a2, w.b1, w.b2)...)
		w.setEndpoints(good, w.a1.Endpoint)
		w.await(w.client, clusterIP(good), servedBy(w.a1))
		w.expect(w.client, clusterIP(bad), servedBy(w.b1, w.b2))
		w.awaitLog(`The kernel rejects a Service's rules.*/bad"`)
		w.awaitSeries("sluice_quarantined_service service="+w.namespace+"/bad", 2)
		w.expectSeries("sluice_quarantined_service", 2)
		w.awaitSeriesAbove("sluice_restore_failures_total cause=rejected", 0)
		w.awaitReport("bad in quarantine in both families", func(s reported) bool {
			return len(s.Quarantined) == 2 && s.Quarantined[0].Service == w.namespace+"/bad" &&
				s.Quarantined[0].Error != ""
		})
		w.awaitNote("bad", "in quarantine, with its last good rules")

		w.setEndpoints(bad, ready(w.a2, w.b2)...)
		w.settle()
		w.expect(w.client, clusterIP(bad), servedBy(w.b2))
	})
}

func TestRetriesOfARejectedServiceArePacedAndHealthy(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		web := w.service("web", ready(w.b1))
		poison := w.newPoison(leadingTo(w.a2))
		w.startWrapped(poison.dir, oftenCompare)

		poison.on()
		w.setEndpoints(web, ready(w.a2, w.b1)...)
		w.awaitSeries("sluice_quarantined_services", 2)

		// Each family retries, at least 2 s apart. Health, which waits 2 s for a change, passes meanwhile.
		rejections := func() int {
			info, err := os.Stat(filepath.Join(poison.dir, "rejections"))
			w.must(err)
			return int(info.Size())
		}
		began, before := time.Now(), rejections()
		w.eventually(func() error {
			if got := rejections() - before; got < 3 || time.Since(began) < 3*time.Second {
				return fmt.Errorf("%d retries, want a second one in some family", got)
			}
			return nil
		})
		// A trial may have been under way in each family, and the next may be due.
		if got, took := rejections()-before, time.Since(began); got > 2*(2+int(took/(2*time.Second))) {
			w.Errorf("%d retries within %v", got, took)
		}
		w.must(w.a.ExpectStatus(lab.HealthURL+"/healthz", http.StatusOK))
	})
}

func TestARejectedServiceIsRetriedUnprompted(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		web := w.service("web", ready(w.b1))
		poison := w.newPoison(leadingTo(w.a2))
		w.startWrapped(poison.dir)

		poison.on()
		w.setEndpoints(web, ready(w.a2, w.b1)...)
		w.awaitLog(`(?s)(The kernel rejects a Service's rules.*){2}`)
		poison.off()
		w.awaitSeries("sluice_quarantined_services", 0)
		w.await(w.client, clusterIP(web), servedBy(w.a2, w.b1))
	})
}

func TestRejectedServicesHoldUpNoStartAndCanBeDeleted(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		old := w.service("old", ready(w.b1), asNodePort)
		w.start().Kill()
		w.setEndpoints(old, ready(w.a2, w.b1)...)
		fresh, good := w.service("fresh", ready(w.a2)), w.service("good", ready(w.a1))
		poison := w.newPoison(leadingTo(w.a2))
		poison.on()
		load := w.newLoad()
		load.connect(w.client, clusterIP(old))

		w.startWrapped(poison.dir)
		load.expectOnly(lab.Served)
		w.expect(w.client, clusterIP(good), servedBy(w.a1))
		w.expect(w.client, clusterIP(old), servedBy(w.b1))
		w.expect(w.client, clusterIP(fresh), refused)
		w.expectSeries("sluice_quarantined_service", 4)

		w.remove(old)
		w.remove(fresh)
		w.settle()
		w.expect(w.outside, nodePort(w.a, old), closedPort)
		w.expectSeries("sluice_quarantined_services", 0)
	})
}

func TestAServiceWhoseAffinityIsRejectedServesWithoutIt(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		web := w.service("web", ready(w.a1, w.b1))
		poison := w.newPoison(withAffinity) // The check for the extension passes.
		poison.on()
		w.startWrapped(poison.dir)
		load := w.newLoad()
		load.connect(w.client, clusterIP(web))

		w.update(web, affinity(3600))
		w.awaitSeries("sluice_quarantined_services", 2)
		w.startWrapped(poison.dir)
		w.expectSeries("sluice_quarantined_services", 2)
		load.expectOnly(lab.Served)
		w.expect(w.client, clusterIP(web), servedBy(w.a1, w.b1))
	})
}

func TestARejectedServiceFailsItsHealthCheckWithoutALocalPod(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		web := w.service("web", ready(w.a1, w.b1), asLoadBalancer, externalLocal)
		poison := w.newPoison(leadingTo(w.a2))
		poison.on()
		w.startWrapped(poison.dir)

		w.setEndpoints(web, ready(w.a1, w.a2, w.b1)...)
		w.awaitSeries("sluice_quarantined_services", 2)
		w.settle()
		w.expectHealthCheck(web, http.StatusOK, 1)

		w.setEndpoints(web, ready(w.a2, w.b1)...) // a2 is local too, but has no rule.
		w.settle()
		w.expect(w.outside, nodePort(w.a, web), dropped)
		w.expectHealthCheck(web, http.StatusServiceUnavailable, 0)
	})
}

func TestRulesThatAreNoLongerAcceptedHoldUpNoRepair(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		bad, good := w.service("bad", ready(w.a2)), w.service("good", ready(w.b1))
		poison := w.newPoison(leadingTo(w.a2))
		w.startWrapped(poison.dir)

		poison.on()
		if w.backend == lab.NFTables { // A flush would leave the endpoints, which are data.
			w.nft("delete table TABLE")
		} else {
			w.flushTables("nat")
		}
		w.await(w.client, clusterIP(good), servedBy(w.b1))
		w.await(w.client, clusterIP(bad), refused)
		w.expectSeries("sluice_quarantined_service service="+w.namespace+"/bad", 2)
		w.expectSeries("sluice_quarantined_service", 2)
	})
}
