package fleet

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/sluice/sluice/internal/ask/result"
	"github.com/sluice/sluice/internal/ask/text"
	"github.com/sluice/sluice/internal/budget"
)

const (
	// shortWait is how long to wait for something that is nice to have, or should be there already.
	shortWait = 30 * time.Second
	// A node of the batch is first looked at every swapPace. A long wait slows that down, to spare the API server.
	swapPace, slowestPace = 250 * time.Millisecond, 2 * time.Second

	planeVariable = "SLUICE_DATAPLANE"
	planeFlag     = "--dataplane"
)

// ownPlane leaves the data plane to the mode, even if a ConfigMap in envFrom names another.
var ownPlane = corev1.EnvVar{Name: planeVariable, Value: "auto"}

// member is a node with the DaemonSet's pods, and what the first of them answers.
type member struct {
	*node
	answer answer
	// silence says why there is no answer.
	silence error
	sluice  bool
}

// pod is the zero Pod for a node that has none.
func (m member) pod() Pod {
	if len(m.pods) == 0 {
		return Pod{}
	}
	return m.pods[0]
}

// image is empty for a node without a pod.
func (m member) image() string {
	if len(m.pods) == 0 {
		return ""
	}
	return proxyContainer(m.pod().spec).Image
}

func (m member) answersAsSluice() bool { return m.answer.proxy == result.ProxySluice }

func (m member) has(pod Pod) bool {
	return slices.ContainsFunc(m.pods, func(own Pod) bool { return own.uid == pod.uid })
}

// offPlane reports whether Sluice may be on another data plane than kube-proxy has in that mode.
func (m member) offPlane() bool {
	const nftables = "nftables"
	if !m.sluice {
		return false
	} else if m.answer.Mode != "" {
		return (m.answer.Mode == nftables) != (m.answer.Dataplane == nftables)
	}
	c := proxyContainer(m.pod().spec)
	return strings.Contains(strings.Join(slices.Concat(c.Command, c.Args), " "), planeFlag) ||
		slices.ContainsFunc(c.Env, func(v corev1.EnvVar) bool { return v.Name == planeVariable && v != ownPlane })
}

// changingPlane reports whether an undo has given the node a Sluice on the mode's own plane that does not serve yet.
func (m member) changingPlane() bool {
	return m.sluice && slices.Contains(proxyContainer(m.pod().spec).Env, ownPlane) &&
		m.serves(result.ProxySluice) != nil
}

func filter(members []member, keep func(member) bool) []member {
	return slices.DeleteFunc(slices.Clone(members), func(m member) bool { return !keep(m) })
}

func namesOf(members []member) (names []string) {
	for _, m := range members {
		names = append(names, m.name)
	}
	return names
}

// each runs work on all items at once.
func each[T any](items []T, work func(int, T) error) error {
	errs := make([]error, len(items))
	var group sync.WaitGroup
	for i, item := range items {
		group.Go(func() { errs[i] = work(i, item) })
	}
	group.Wait()
	return errors.Join(errs...)
}

// look returns the named node, or all. A proxy that does not answer is known by its image.
func (s *swap) look(ctx context.Context, name string) ([]member, error) {
	nodes, err := s.find(ctx, name)
	if err != nil {
		return nil, err
	}
	members := make([]member, len(nodes))
	_ = each(nodes, func(i int, n *node) error { // A node's silence is no error.
		n.pods = slices.DeleteFunc(n.pods, func(pod Pod) bool { return pod.owner != s.object.UID })
		m := member{node: n}
		if fault := n.fault(); fault != "" || !n.ready {
			m.silence = errors.New(cmp.Or(fault, notReady))
		} else {
			m.answer, m.silence = s.ask(ctx, m.pod(), "")
		}
		m.sluice = m.answersAsSluice() || m.silence != nil && len(n.pods) > 0 && m.image() != imageOf(s.record.Before)
		members[i] = m
		return nil
	})
	for _, m := range members {
		if err := cmp.Or(denied(m.silence), ctx.Err()); err != nil {
			return nil, err
		}
	}
	return members, nil
}

// survey returns all nodes that have a pod of the DaemonSet, and counts them for the result.
func (s *swap) survey(ctx context.Context) ([]member, error) {
	members, err := s.look(ctx, "")
	members = filter(members, func(m member) bool { return len(m.pods) > 0 })
	if err == nil {
		s.result.Nodes, s.result.OnSluice = len(members), len(filter(members, func(m member) bool { return m.sluice }))
	}
	return members, err
}

// surveyAtRest first gives pods that are being replaced some time, or their nodes would be missed.
func (s *swap) surveyAtRest(ctx context.Context) ([]member, error) {
	for began := time.Now(); ; budget.Sleep(ctx, time.Second) {
		members, err := s.survey(ctx)
		status, statusErr := s.status(ctx)
		atRest := len(members) >= int(status.DesiredNumberScheduled) &&
			!slices.ContainsFunc(members, func(m member) bool { return m.ready && m.pod().leaving })
		if err = cmp.Or(interrupted(ctx), err, statusErr); err != nil || atRest || time.Since(began) > shortWait {
			return members, err
		}
	}
}

// members returns the named nodes as they are now, without those that have left the cluster.
func (s *swap) members(ctx context.Context, names []string) ([]member, error) {
	found := make([][]member, len(names))
	err := each(names, func(i int, name string) (err error) {
		found[i], err = s.look(ctx, name)
		return err
	})
	return slices.Concat(found...), cmp.Or(interrupted(ctx), err)
}

// final marks a failure that waiting does not cure.
type final struct{ error }

// poll calls check until it passes or the time is up, and then returns its last complaint.
func poll(ctx context.Context, limit time.Duration, check func() error) error {
	for began := time.Now(); ; budget.Sleep(ctx, min(swapPace+time.Since(began)/10, slowestPace)) {
		err := check()
		switch {
		case err == nil, ctx.Err() != nil, errors.Is(err, errChanged), errors.As(err, &final{}):
			return err
		case time.Since(began) > limit:
			return fmt.Errorf("after %v, %w", limit, err)
		}
	}
}

// await waits until a node passes a check, or has left the cluster.
func (s *swap) await(ctx context.Context, name string, limit time.Duration, check func(member) error) error {
	err := poll(ctx, limit, func() error {
		found, err := s.look(ctx, name)
		if len(found) == 0 {
			return err
		}
		return check(found[0])
	})
	if err != nil {
		return fmt.Errorf("%s: %w", name, err)
	}
	return nil
}

// replace gives nodes new pods of a template, and leaves the DaemonSet parked.
func (s *swap) replace(ctx context.Context, batch []member, template corev1.PodTemplateSpec) error {
	if err := s.lend(ctx, template); err != nil {
		return err
	}
	// A controller that has not seen the template yet would make pods of the one before.
	err := poll(ctx, s.Timeout, func() error {
		status, err := s.status(ctx)
		if err == nil && status.ObservedGeneration < s.object.Generation {
			return errors.New("the DaemonSet's controller has not seen the change")
		}
		return err
	})
	if err == nil {
		err = s.deletePods(ctx, batch)
	}
	if err == nil {
		err = each(batch, func(_ int, was member) error {
			return s.await(ctx, was.name, s.Timeout, func(m member) error {
				if slices.ContainsFunc(m.pods, was.has) {
					return fmt.Errorf("pod %s has not ended", was.pod())
				} else if len(m.pods) == 0 {
					return fmt.Errorf("it has no new pod; see the events of DaemonSet %s", s.name())
				}
				return nil
			})
		})
	}
	return cmp.Or(s.park(ctx), err)
}

func (s *swap) deletePods(ctx context.Context, batch []member) error {
	return each(batch, func(_ int, m member) error {
		return each(m.pods, func(_ int, pod Pod) error { return s.deletePod(ctx, pod) })
	})
}

// revert returns nodes to kube-proxy. It is not interrupted, since kube-proxy could then
// start on a node that has yet to change its data plane.
func (s *swap) revert(ctx context.Context, batch []member) (err error) {
	ctx = context.WithoutCancel(ctx)
	// kube-proxy deletes the other plane's rules before it writes its own. Sluice does it the other way round.
	if moving := filter(batch, func(m member) bool { return m.offPlane() || m.changingPlane() }); len(moving) > 0 {
		if err := s.moveToOwnPlane(ctx, moving); err != nil {
			return err
		}
		batch, err = s.members(ctx, namesOf(batch))
		if err != nil {
			return err
		}
	}
	s.say("starting kube-proxy")
	if err := s.replace(ctx, batch, s.upstream); err != nil {
		return err
	}
	return each(batch, func(_ int, m member) error { return s.await(ctx, m.name, s.Timeout, servesAsUpstream) })
}

func (s *swap) moveToOwnPlane(ctx context.Context, batch []member) error {
	s.say("moving Sluice to the mode's own data plane")
	if off := filter(batch, member.offPlane); len(off) > 0 {
		if err := s.replace(ctx, off, onOwnPlane(s.upstream, off[0].pod().spec)); err != nil {
			return err
		}
	}
	err := each(batch, func(_ int, m member) error { return s.await(ctx, m.name, s.Timeout, s.servesAsSluice(ctx)) })
	if err != nil { // A Sluice that does not work is no reason to keep it.
		s.Log.Line(text.Warn("  that failed, so new connections may fail until kube-proxy has started: %v", err))
	}
	return nil
}

// onOwnPlane returns a template for a pod's Sluice that leaves the data plane to the mode.
func onOwnPlane(template corev1.PodTemplateSpec, sluice *corev1.PodSpec) corev1.PodTemplateSpec {
	template = withImage(template, proxyContainer(sluice).Image)
	c := proxyContainer(&template.Spec)
	// The command line is kube-proxy's, and so has none of Sluice's flags.
	c.Env = slices.DeleteFunc(slices.Clone(proxyContainer(sluice).Env), func(v corev1.EnvVar) bool {
		return v.Name == planeVariable
	})
	c.Env = append(c.Env, ownPlane)
	template.Spec.ImagePullSecrets = sluice.ImagePullSecrets
	return template
}

// serves says what keeps a node from having a healthy proxy of one kind.
func (m member) serves(proxy string) error {
	withFaults := func(complaint string) error {
		return errors.New(strings.Join(append([]string{complaint}, m.answer.Faults()...), "; "))
	}
	switch {
	case m.silence != nil:
		return m.silence
	case m.answer.proxy != proxy:
		return fmt.Errorf("it answers as %s, not as %s", m.answer.proxy, proxy)
	case !m.answer.Synced:
		return withFaults("it has not written its first rules")
	case !m.answer.Healthy:
		return withFaults(proxy + " is unhealthy")
	case !m.pod().ready:
		return fmt.Errorf("pod %s is not ready", m.pod())
	}
	return nil
}

// servesAsUpstream cannot wait for kube-proxy's rules, of which it does not tell. Sluice's serve until then.
func servesAsUpstream(m member) error { return m.serves(result.ProxyUpstream) }

// servesAsSluice does not wait for a Sluice that has exited.
func (s *swap) servesAsSluice(ctx context.Context) func(member) error {
	return func(m member) error {
		switch pod := m.pod(); {
		case pod.exited:
			return final{errors.New(strings.TrimSpace("Sluice has exited\n" + s.lastWords(ctx, pod)))}
		case slices.Contains(hopeless, pod.fault):
			return final{m.silence}
		}
		return m.serves(result.ProxySluice)
	}
}

// lastWords returns the end of the log of a container that has exited, or nothing if that cannot be read.
func (s *swap) lastWords(ctx context.Context, pod Pod) string {
	for _, previous := range []string{"true", "false"} { // The kubelet may have started it again.
		log, err := s.pod(http.MethodGet, pod.Namespace, pod.Name).SubResource("log").
			Param("container", pod.Container).Param("previous", previous).Param("tailLines", "5").Do(ctx).Raw()
		if err == nil {
			return string(log)
		}
	}
	return ""
}
