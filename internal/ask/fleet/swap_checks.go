package fleet

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/sluice/sluice/internal/ask/checkup"
	"github.com/sluice/sluice/internal/ask/result"
	"github.com/sluice/sluice/internal/ask/text"
	"github.com/sluice/sluice/internal/source/kubeapi"
)

// visitFinding names a failure to check a node at all. It cannot be accepted.
const visitFinding = "visit"

// harmful are the troubles with which a new Sluice does not count as caught up.
var harmful = []result.Trouble{
	result.TroubleSource, result.TroubleNodeMissing, result.TroubleWrites, result.TroubleRepair,
	result.TroubleQuarantine, result.TroubleOtherProxy,
}

// inspection is what was seen on a node under kube-proxy.
type inspection struct {
	node string
	// visitors are all pods that were made for it, and clients those that dial.
	visitors []Pod
	clients  []dialler
	findings []result.Finding
}

// inspect checks nodes that run kube-proxy. The visitors stay until leave is called.
func (s *swap) inspect(ctx context.Context, batch []member) (_ []inspection, leave func(), _ error) {
	inspections := make([]inspection, len(batch))
	leave = func() {
		err := each(inspections, func(_ int, in inspection) error {
			return each(in.visitors, func(_ int, pod Pod) error { return s.deletePod(ctx, pod) })
		})
		if err != nil {
			s.Log.Line(text.Warn("  %v", err))
		}
	}
	services, err := s.servicesToDial(ctx)
	if err == nil {
		err = each(batch, func(i int, m member) error {
			in := &inspections[i]
			in.node = m.name
			if err := s.inspectNode(ctx, in, frontendsOn(m.node, services)); err != nil {
				in.findings = append(in.findings, result.Finding{Name: visitFinding, Text: err.Error(), Stops: true})
			}
			return nil
		})
	}
	return inspections, leave, cmp.Or(interrupted(ctx), err)
}

func (s *swap) inspectNode(ctx context.Context, in *inspection, frontends []frontend) error {
	// If the health port cannot be reached now, Sluice could not be checked afterwards.
	err := s.await(ctx, in.node, min(s.Timeout, shortWait), servesAsUpstream)
	if err != nil {
		return fmt.Errorf("kube-proxy does not answer as healthy on %w", err)
	}
	onHost := visitor(in.node, s.Image)
	resemble(onHost, s.object.Namespace, &s.sluice.Spec)
	onHost.Labels[swapKey] = s.object.Name
	for _, wanted := range []*corev1.Pod{onHost, ordinary(onHost)} {
		pod, err := s.arrive(ctx, wanted)
		if err != nil {
			return err
		}
		in.visitors = append(in.visitors, pod)
	}
	host, guest := in.visitors[0], in.visitors[1]
	if err := s.awaitRunning(ctx, host); err != nil {
		return err
	}
	in.findings = slices.Concat(s.compare(ctx, host), s.doctor(ctx, host))
	in.clients = []dialler{{pod: host, place: "the node"}}

	soon, cancel := context.WithTimeout(ctx, shortWait)
	defer cancel()
	if s.awaitRunning(soon, guest) == nil {
		in.clients = append(in.clients, dialler{pod: guest, place: "a pod"})
	} else {
		in.findings = append(in.findings, s.finding("dial", false,
			"A pod on the pods' network did not start, so the Services are dialled only from the node."))
	}
	return each(in.clients, func(i int, _ dialler) error { return s.dialBefore(ctx, &in.clients[i], frontends) })
}

// ordinary returns a visitor like another, but on the pods' network and without privileges.
func ordinary(visitor *corev1.Pod) *corev1.Pod {
	pod := visitor.DeepCopy()
	pod.Spec.HostNetwork, pod.Spec.HostPID, pod.Spec.Volumes = false, false, nil
	c := proxyContainer(&pod.Spec)
	c.SecurityContext, c.VolumeMounts, c.Env, c.EnvFrom = nil, nil, nil, nil
	return pod
}

// sweep deletes the visitors of a run that was killed.
func (s *swap) sweep(ctx context.Context) error {
	q := kubeapi.Query{Resource: "pods", Namespace: s.object.Namespace}
	q.LabelSelector = swapKey + "=" + s.object.Name
	var left []Pod
	_, err := list(ctx, s.Client, q, func(pod *corev1.Pod) { left = append(left, s.newPod(pod)) })
	return cmp.Or(err, each(left, func(_ int, pod Pod) error { return s.deletePod(ctx, pod) }))
}

func (s *swap) finding(name string, serious bool, text string, details ...string) result.Finding {
	return result.Finding{Name: name, Text: text, Details: details, Stops: serious && !slices.Contains(s.Accept, name)}
}

// comparison is what a swap reads of the report of "sluice compare".
type comparison struct {
	Differences []struct {
		Service, Frontend string
		KubeProxy, Sluice struct {
			Verdict   string
			Endpoints []string
		}
	}
	Affected []struct {
		Area, Change, Impact string
		Services, Causes     []string
	}
	Warnings []string
}

func (s *swap) compare(ctx context.Context, visitor Pod) (findings []result.Finding) {
	report, err := query[comparison](ctx, s.Client, visitor, "", "compare")
	if err != nil {
		return []result.Finding{s.finding("compare", true, err.Error())}
	}
	var differences []string
	for _, d := range report.Differences {
		differences = append(differences, fmt.Sprintf("%s %s: %s (%s) by kube-proxy, %s (%s) by Sluice",
			cmp.Or(d.Service, "no Service"), d.Frontend,
			d.KubeProxy.Verdict, text.Count(len(d.KubeProxy.Endpoints), "endpoint"),
			d.Sluice.Verdict, text.Count(len(d.Sluice.Endpoints), "endpoint")))
	}
	if len(differences) > 0 {
		findings = append(findings, s.finding("compare", true, "Sluice would treat these frontends differently.",
			checkup.Abridge(differences)...))
	}
	for _, a := range report.Affected {
		if a.Impact == "harmless" && !s.DryRun {
			continue
		}
		findings = append(findings, s.finding(a.Impact+"-difference", a.Impact == "major",
			strings.ReplaceAll(a.Area, "`", "")+": "+a.Change, checkup.Abridge(slices.Concat(a.Causes, a.Services))...))
	}
	for _, warning := range report.Warnings {
		findings = append(findings, s.finding("settings", false, warning))
	}
	return findings
}

func (s *swap) doctor(ctx context.Context, visitor Pod) (findings []result.Finding) {
	report, err := query[checkup.Report](ctx, s.Client, visitor, "", "doctor")
	if err != nil {
		return []result.Finding{s.finding("doctor", true, err.Error())}
	}
	for _, o := range report.Checks {
		if o.Result != checkup.Pass {
			findings = append(findings, s.finding(o.Check, o.Result != checkup.Warn, o.Finding,
				append(checkup.Abridge(o.Details), "Fix: "+o.Fix)...))
		}
	}
	return findings
}

// relapses finds the nodes whose Sluice has passed its checks, and has failed since.
func (s *swap) relapses(members []member) (found []inspection) {
	for _, m := range members {
		if err := m.serves(result.ProxySluice); err != nil && m.ready && s.passed(m) {
			finding := s.finding("relapse", true, "Sluice has passed its checks, but now: "+err.Error())
			found = append(found, inspection{node: m.name, findings: []result.Finding{finding}})
		}
	}
	return found
}

// collect adds findings to the result. One that nodes share stands once.
func (s *swap) collect(inspections []inspection) {
	for _, in := range inspections {
		for _, f := range in.findings {
			i := slices.IndexFunc(s.result.Findings, func(known result.Finding) bool {
				return known.Name == f.Name && known.Text == f.Text && slices.Equal(known.Details, f.Details)
			})
			if i < 0 {
				i, s.result.Findings = len(s.result.Findings), append(s.result.Findings, f)
			}
			s.result.Findings[i].Nodes = append(s.result.Findings[i].Nodes, in.node)
		}
	}
}

// stoppedBy returns an error if a finding stops the swap.
func stoppedBy(findings []result.Finding) error {
	var names []string
	for _, f := range findings {
		if f.Stops && f.Name == visitFinding {
			return fmt.Errorf("%s could not be checked: %s", text.Names(f.Nodes), f.Text)
		} else if f.Stops && !slices.Contains(names, f.Name) {
			names = append(names, f.Name)
		}
	}
	if len(names) == 0 {
		return nil
	}
	return fmt.Errorf("a check failed. Remove the cause, or go on in spite of it with --accept=%s",
		strings.Join(names, ","))
}

// verify checks the nodes' new Sluices, and then stamps their pods.
func (s *swap) verify(ctx context.Context, inspections []inspection) error {
	cluster, err := s.census(ctx)
	if err != nil {
		return err
	}
	pods := make([]Pod, len(inspections))
	err = each(inspections, func(i int, in inspection) error {
		err := s.await(ctx, in.node, s.Timeout, func(m member) error {
			pods[i] = m.pod()
			return cmp.Or(s.servesAsSluice(ctx)(m), cluster.caughtUp(m.answer))
		})
		if err != nil {
			return err
		}
		if err := each(in.clients, func(_ int, d dialler) error { return s.dialAfter(ctx, in.node, d) }); err != nil {
			return err
		}
		// Rules outlast their writer, so the answers do not show that it still runs.
		return s.await(ctx, in.node, s.Timeout, s.servesAsSluice(ctx))
	})
	if err != nil {
		return err
	}
	for _, in := range inspections {
		var answers []string
		for _, d := range in.clients {
			answers = append(answers, fmt.Sprintf("%d from %s", len(d.answered), d.place))
		}
		s.Log.Line(text.Good("  %s", in.node),
			text.Plain(": ready and caught up; frontends that still answer: %s", strings.Join(answers, ", ")))
	}
	patch := fmt.Appendf(nil, `{"metadata": {"annotations": {%q: %q}}}`, swapKey, s.stamp)
	return each(pods, func(_ int, pod Pod) error {
		if pod.Name == "" { // The node has left.
			return nil
		}
		return s.pod(http.MethodPatch, pod.Namespace, pod.Name).
			SetHeader("Content-Type", string(types.MergePatchType)).Body(patch).Do(ctx).Error()
	})
}

// caughtUp says what a node lacks of the cluster's state.
func (c *census) caughtUp(a answer) error {
	if slices.ContainsFunc(a.Troubles, func(t result.Trouble) bool { return slices.Contains(harmful, t) }) {
		return errors.New("Sluice reports: " + strings.Join(a.Faults(), "; "))
	} else if behind := c.after(a.Committed); behind > 0 {
		return fmt.Errorf("it is %s behind the API server", text.Count(behind, "object"))
	}
	return nil
}
