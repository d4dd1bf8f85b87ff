package fleet

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/sluice/sluice/internal/ask/result"
	"github.com/sluice/sluice/internal/ask/text"
)

// notReadyFinding is the name by which the operator lets a swap finish without the nodes that are down.
const notReadyFinding = "not-ready"

// planSwap reads where the swap stands, and works out the rest. It changes nothing.
func (c *Client) planSwap(ctx context.Context, options SwapOptions) (*swap, []member, error) {
	selector, err := labels.Parse(c.options.NodeSelector)
	if err != nil {
		return nil, nil, err
	}
	d, err := readDaemonSet(ctx, c.api, cmp.Or(c.options.ProxyNamespace, metav1.NamespaceSystem), options.DaemonSet)
	if err != nil {
		return nil, nil, err
	}
	own := *c
	own.options.NodeSelector, own.options.ProxyNamespace = "", d.object.Namespace
	own.options.ProxySelectors = []string{metav1.FormatLabelSelector(d.object.Spec.Selector)}
	s := &swap{Client: &own, SwapOptions: options, daemonSet: d, selector: selector}
	members, err := s.survey(ctx)
	if err != nil {
		return nil, nil, err
	}
	if s.record.Finished && !slices.ContainsFunc(members, member.answersAsSluice) &&
		repository(imageOf(s.object.Spec.Template)) == repository(imageOf(s.record.Before)) {
		s.forget() // kube-proxy has come back in another way.
	}
	if s.undoing() {
		err = s.aimBack(ctx, members)
	} else {
		err = s.aimForward(members)
	}
	if err == nil { // Again, now that kube-proxy's image is known for certain.
		members, err = s.survey(ctx)
	}
	if err == nil {
		err = s.checkChoice(members)
	}
	s.result.DaemonSet, s.result.DryRun, s.result.Batches = s.name(), s.DryRun, s.batches(s.due(members))
	if !s.atGoal(members) {
		s.explainPlan(members)
	}
	return s, members, err
}

func (s *swap) aimForward(members []member) error {
	now := imageOf(s.object.Spec.Template)
	switch {
	case s.record.Finished && now == s.Image:
	case s.record.Finished, slices.ContainsFunc(members, member.answersAsSluice) && !s.open():
		return fmt.Errorf("DaemonSet %s already runs Sluice, with the image %s. To upgrade, use kubectl set image",
			s.name(), now)
	case s.Image == imageOf(s.upstream):
		return fmt.Errorf("%s is the image that DaemonSet %s has: give Sluice's", s.Image, s.name())
	}
	s.sluice = withImage(s.upstream, s.Image)
	template, _ := json.Marshal(s.sluice) // It is an API type.
	s.stamp = fmt.Sprintf("%.8x", sha256.Sum256(template))
	s.result.Proxy, s.result.Image = result.ProxySluice, s.Image

	if status := s.object.Status; !s.recorded() && status.UpdatedNumberScheduled < status.DesiredNumberScheduled {
		s.result.Findings = append(s.result.Findings, s.finding("rollout", true,
			"Not all of kube-proxy's pods have the DaemonSet's present template, so compare may approve other "+
				"settings than Sluice would get. Let the roll-out finish first."))
	}
	return nil
}

func (s *swap) aimBack(ctx context.Context, members []member) error {
	var images []string
	for _, m := range filter(members, member.answersAsSluice) {
		images = append(images, m.image())
	}
	// A Sluice that cannot start does not answer, and is the one that most needs an undo.
	now := imageOf(s.object.Spec.Template)
	provesUpstream := func(m member) bool { return m.answer.proxy == result.ProxyUpstream && m.image() == now }
	if !namedKubeProxy(now) && !slices.ContainsFunc(members, provesUpstream) {
		images = append(images, now)
	}
	if !s.recorded() && len(images) > 0 {
		if err := s.recall(ctx, images); err != nil {
			return err
		}
	}
	if !s.partial() || !s.open() {
		s.upstream = s.record.Before
	}
	s.result.Proxy, s.result.Image = result.ProxyUpstream, imageOf(s.upstream)
	return nil
}

// checkChoice refuses a choice of nodes that would silently do less than it says.
func (s *swap) checkChoice(members []member) error {
	for _, name := range s.Only {
		i := slices.IndexFunc(members, func(m member) bool { return m.name == name })
		if i < 0 {
			return fmt.Errorf("there is no node %q with a pod of DaemonSet %s", name, s.name())
		} else if !members[i].ready {
			return fmt.Errorf("node %s is not Ready", name)
		}
	}
	if s.partial() && !slices.ContainsFunc(members, s.chosen) {
		return fmt.Errorf("no node with a pod of DaemonSet %s matches %q", s.name(), s.selector)
	} else if len(members) == 0 && !s.undoing() {
		return fmt.Errorf("DaemonSet %s has no pod on any node", s.name())
	}
	return nil
}

func (s *swap) chosen(m member) bool {
	return s.selector.Matches(labels.Set(m.labels)) && (len(s.Only) == 0 || slices.Contains(s.Only, m.name))
}

// passed reports whether the node has Sluice as this swap wants it.
func (s *swap) passed(m member) bool {
	return s.record.Finished || m.sluice && m.pod().stamp == s.stamp && !m.pod().leaving
}

// due names the nodes that are still to move. Those of the control plane come last.
func (s *swap) due(members []member) []string {
	var first, last []string
	for _, m := range members {
		_, controlPlane := m.labels["node-role.kubernetes.io/control-plane"]
		switch {
		case !m.ready, !s.chosen(m), s.undoing() && !m.sluice, !s.undoing() && s.passed(m):
		case controlPlane:
			last = append(last, m.name)
		default:
			first = append(first, m.name)
		}
	}
	return append(first, last...)
}

func (s *swap) explainPlan(members []member) {
	note := func(format string, args ...any) {
		s.result.Notes = append(s.result.Notes, fmt.Sprintf(format, args...))
	}
	if !s.undoing() || s.partial() {
		note("Until the swap is finished, a node that reboots keeps its proxy. One that joins gets kube-proxy, " +
			"and so does one whose pod is deleted, or ended by a graceful node shutdown.")
	}
	moving := filter(members, func(m member) bool { return s.undoing() && s.chosen(m) && m.offPlane() })
	if len(moving) > 0 {
		note("So that no connection is lost, these first move to their mode's own data plane: %s.",
			text.Names(namesOf(moving)))
	}
	if s.undoing() && !equality.Semantic.DeepEqual(withImage(s.object.Spec.Template, imageOf(s.upstream)), s.upstream) {
		note("Other changes to the pod template since the swap, such as variables and probes, are undone too.")
	}
	down := filter(members, func(m member) bool { return !m.ready && s.chosen(m) && m.sluice == s.undoing() })
	if len(down) > 0 {
		note("Not Ready, and so not waited for: %s.", text.Names(namesOf(down)))
	}
	if !s.undoing() {
		s.collect(s.relapses(members))
	}
	for _, manager := range managers(&s.object) {
		s.result.Findings = append(s.result.Findings, s.finding("managed", false, manager))
	}
}

// managerSigns has, for what may write a DaemonSet back, the starts of the labels, annotations and field managers
// that it leaves.
var managerSigns = map[string][]string{
	"`kubeadm upgrade`":               {"kubeadm"},
	"The add-on manager":              {"addonmanager.kubernetes.io/mode=Reconcile"},
	"An update of the EKS add-on":     {"eks"},
	"AKS":                             {"kubernetes.azure.com/managedby"},
	"Argo CD":                         {"argocd"},
	"Flux":                            {"kustomize.toolkit.fluxcd.io/", "helm.toolkit.fluxcd.io/"},
	"Gardener":                        {"resources.gardener.cloud/"},
	"`helm upgrade`":                  {"meta.helm.sh/"},
	"k0s":                             {"k0s"},
	"Rancher":                         {"objectset.rio.cattle.io/"},
	"The tool that has it in its set": {"config.k8s.io/owning-inventory", "applyset.kubernetes.io/"},
}

// managers warns of each thing that may undo a change to the DaemonSet.
func managers(object *appsv1.DaemonSet) (warnings []string) {
	var signs []string
	for _, pairs := range []map[string]string{object.Labels, object.Annotations} {
		for key, value := range pairs {
			signs = append(signs, key+"="+value)
		}
	}
	for _, entry := range object.ManagedFields {
		signs = append(signs, entry.Manager)
	}
	warn := func(who string) {
		warnings = append(warnings, who+" may write the DaemonSet back, and undo this. "+
			"Pause it meanwhile. Afterwards give it the same image, or swap again when it has run.")
	}
	for _, who := range slices.Sorted(maps.Keys(managerSigns)) {
		if slices.ContainsFunc(signs, func(sign string) bool {
			return slices.ContainsFunc(managerSigns[who], func(start string) bool {
				return strings.HasPrefix(sign, start)
			})
		}) {
			warn(who)
		}
	}
	for _, owner := range object.OwnerReferences {
		warn(fmt.Sprintf("The controller of %s %s", owner.Kind, owner.Name))
	}
	return warnings
}
