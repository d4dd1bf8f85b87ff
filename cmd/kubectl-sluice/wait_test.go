package main

import (
	"errors"
	"net/http"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/sluice/sluice/pkg/report"
	"github.com/sluice/sluice/test/lab"
)

const waitForWeb = "wait svc/web -l world=@ "

func TestWaitNamesEachNodeThatLags(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	web, heard := w.service(func(s *corev1.Service) {
		s.Spec.IPFamilyPolicy = new(corev1.IPFamilyPolicyRequireDualStack)
	}, "a", "b")
	w.slice("unrelated", "other")
	for name, change := range map[string]func(*report.Status){
		"good":     func(*report.Status) {},
		"others":   func(s *report.Status) { s.Quarantined = []report.Quarantine{{UID: "another"}} },
		"service":  func(s *report.Status) { s.Committed.Services-- },
		"slice":    func(s *report.Status) { s.Committed.EndpointSlices--; s.Lock = &report.Lock{} },
		"rejects":  func(s *report.Status) { s.Quarantined = []report.Quarantine{{UID: string(web.UID)}} },
		"ipv4":     func(s *report.Status) { s.Families[1].Unavailable = "no ip6tables" },
		"flushed":  func(s *report.Status) { s.Families[0].Repairing = true },
		"starting": func(s *report.Status) { s.Synced = false },
	} {
		w.addNode(name, newProxy(heard).with(change))
	}
	w.addNode("a-silent", silent)
	w.must(w.createNode("bare", corev1.ConditionUnknown))

	// The silent node is asked early, and keeps one of the two slots to the end.
	w.untilTimeUp(waitForWeb+"--timeout=%s --parallel=2 --node-timeout=1h",
		"@/web with 2 ready endpoints is in the kernel of 2 of 10 nodes", `
Lagging @-a-silent no answer before the timeout
@-bare the Node is not Ready; it has no proxy pod
@-flushed another program has changed its rules, or may do so; repairing rules
@-ipv4 it does not serve IPv6
@-rejects its kernel rejects the Service's rules; quarantine
@-service it lacks the last change to the Service
@-slice it lacks the last change to the endpoints; xtables lock busy
@-starting it has not written its first rules
`)
}

// A deletion leaves the newest object as it was, so no object's version shows it.
func TestWaitSeesADeletedSlice(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	_, before := w.service(nil, "old", "new")
	w.must(api.Client.DiscoveryV1().EndpointSlices(w.name).Delete(t.Context(), "old", metav1.DeleteOptions{}))
	after := w.now()
	w.addNode("before", newProxy(before))
	w.addNode("after", newProxy(after))
	w.untilTimeUp(waitForWeb+"--timeout=%s", "1 of 2 nodes",
		"Lagging @-before it lacks the last change to the endpoints\n")
}

// The nodes use such a slice, whose label has outlasted its Service's.
func TestWaitSeesASliceLabelledForAnotherProxy(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	_, before := w.service(nil, "a")
	_, err := api.Client.DiscoveryV1().EndpointSlices(w.name).Patch(t.Context(), "a", types.MergePatchType,
		[]byte(`{"metadata": {"labels": {"service.kubernetes.io/service-proxy-name": "other"}}}`),
		metav1.PatchOptions{})
	w.must(err)
	w.addNode("before", newProxy(before))
	w.untilTimeUp(waitForWeb+"--timeout=%s", "with 1 ready endpoint", "it lacks the last change to the endpoints")
}

func TestWaitForADeletedService(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	_, before := w.service(nil, "a")
	node := newProxy(before)
	w.addNode("node", node)
	w.untilTimeUp(waitForWeb+"--for=delete --timeout=%s", "the API server still has Service @/web")

	w.must(api.Client.CoreV1().Services(w.name).Delete(t.Context(), "web", metav1.DeleteOptions{}))
	after := w.now()
	w.slice("later", "other")
	w.must(w.run(waitForWeb).is(4, "there is no Service @/web", "--for=delete"))
	w.untilTimeUp(waitForWeb+"--for=delete --timeout=%s", "it lacks the last change to the Service")

	node.with(func(s *report.Status) { s.Committed.Services = after.Services })
	w.must(w.run(waitForWeb+"--for=delete").is(0, "@/web is gone from the kernel of 1 of 1 node,"))
}

func TestWaitFollowsNodesThatChange(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	_, heard := w.service(nil, "a")
	slow, replaced := newProxy(report.Versions{Services: 1, EndpointSlices: 1}), newProxy(report.Versions{})
	w.addNode("slow", slow)
	w.addNode("replaced", replaced)
	w.must(w.createNode("leaving", corev1.ConditionFalse))

	done := make(chan outcome, 1)
	go func() { done <- w.run(waitForWeb + "--timeout=" + patience.String()) }()
	w.must(lab.Eventually(t.Context(), patience, func() error {
		if slow.asked.Load() < 2 || replaced.asked.Load() < 2 {
			return errors.New("the nodes have not been asked twice")
		}
		return nil
	}))
	slow.with(func(s *report.Status) { s.Committed = heard })
	w.must(api.Client.CoreV1().Pods(w.name).Delete(t.Context(), "replaced", *metav1.NewDeleteOptions(0)))
	w.must(w.createPod("successor", "replaced", newProxy(heard)))
	w.must(api.Client.CoreV1().Nodes().Delete(t.Context(), w.name+"-leaving", metav1.DeleteOptions{}))
	w.must((<-done).is(0, "2 of 2 nodes", "Skipped @-leaving it has left the cluster"))
}

func TestWaitClaimsNothingOfProxiesThatCannotTell(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	_, heard := w.service(nil, "a")
	w.addNode("kube", upstream)
	w.addNode("old", routes(http.StatusOK, "/healthz", "/livez", "/readyz"))
	w.addNode("files", newProxy(report.Versions{}).with(func(s *report.Status) {
		s.Source.Kind = report.SourceManifests
	}))
	w.must(w.createNode("dead", corev1.ConditionUnknown))
	line := waitForWeb + "--ready-only --node-timeout=1m --timeout=2m"
	w.must(w.run(line+" --sluice-only").is(3, "0 of 0 nodes"))

	w.addNode("new", newProxy(heard))
	w.must(w.run(line).is(3, "1 of 4 nodes", "Unknown @-files its Sluice follows manifests",
		"@-kube it runs kube-proxy", "@-old its Sluice is too old"))
	w.must(w.run(line+" --sluice-only -o json").is(0, `"confirmed": 1`, `"node": "@-dead"`, `"node": "@-kube"`))
}

func TestWaitRefusesAServiceWithoutRules(t *testing.T) {
	t.Parallel()
	for want, edit := range map[string]func(*corev1.Service){
		"is headless": func(s *corev1.Service) { s.Spec.ClusterIP = corev1.ClusterIPNone },
		"is of type ExternalName": func(s *corev1.Service) {
			s.Spec.Type, s.Spec.ExternalName = "ExternalName", "example.com"
		},
		"is labelled for another proxy": func(s *corev1.Service) {
			s.Labels["service.kubernetes.io/service-proxy-name"] = "x"
		},
	} {
		w := newWorld(t)
		w.service(edit)
		w.must(w.run(waitForWeb).is(4, want))
	}
}
