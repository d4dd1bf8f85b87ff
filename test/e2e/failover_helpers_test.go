package e2e

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/sluice/sluice/test/lab"
)

const (
	// heldFor is a little less than the time for which the kernel holds refusals back.
	heldFor = 2400 * time.Millisecond

	failoverProbes, ejections = "sluice_failover_probes_total", "sluice_ejections_total"
)

func toOtherPort(s *corev1.Service) {
	for i := range s.Spec.Ports {
		s.Spec.Ports[i].TargetPort = intstr.FromInt32(otherPort)
	}
}

func asDNS(s *corev1.Service) {
	for i := range s.Spec.Ports {
		s.Spec.Ports[i].Port = 53
	}
}

// sources returns the nft rules that apply a verdict to the packets of some hosts.
func sources(verdict string, hosts ...lab.IPs) (rules []string) {
	for _, ips := range hosts {
		rules = append(rules, fmt.Sprintf("ip saddr %s %s", ips[lab.IPv4], verdict),
			fmt.Sprintf("ip6 saddr %s %s", ips[lab.IPv6], verdict))
	}
	return rules
}

// visitors connect at a steady rate, however long earlier connects take, as a crowd of applications does.
type visitors struct {
	w       *world
	timeout time.Duration
	stop    chan struct{}
	running sync.WaitGroup

	mu     sync.Mutex
	visits []visit
}

type visit struct {
	lab.Result
	what         string
	began, ended time.Time
}

// newVisitors returns visitors that wait so long for each answer.
func (w *world) newVisitors(timeout time.Duration) *visitors {
	v := &visitors{w: w, timeout: timeout, stop: make(chan struct{})}
	w.Cleanup(func() { v.end() })
	return v
}

func (v *visitors) connect(from *lab.Namespace, to target) *visitors {
	const pause, most = 50 * time.Millisecond, 2000
	for _, request := range to.requests() {
		request.Patient, request.Timeout = true, v.timeout
		v.running.Go(func() {
			for range most {
				v.running.Go(func() {
					began := time.Now()
					result := from.Ask(request)
					v.mu.Lock()
					defer v.mu.Unlock()
					v.visits = append(v.visits, visit{result, from.Name + " to " + request.String(), began, time.Now()})
				})
				select {
				case <-v.stop:
					return
				case <-time.After(pause):
				}
			}
		})
	}
	return v
}

// await waits until so many more visits have ended.
func (v *visitors) await(more int) {
	v.w.Helper()
	count := func() int {
		v.mu.Lock()
		defer v.mu.Unlock()
		return len(v.visits)
	}
	want := count() + more
	v.w.eventually(func() error {
		if got := count(); got < want {
			return fmt.Errorf("only %d of %d visits have ended", got, want)
		}
		return nil
	})
}

// end waits for the visits under way, and returns all.
func (v *visitors) end() []visit {
	select {
	case <-v.stop:
	default:
		close(v.stop)
	}
	v.running.Wait()
	return v.visits
}

// expectServed allows a failure only after heldFor. On a busy machine the proxy may need longer than that.
func (v *visitors) expectServed(fault time.Time) {
	v.w.Helper()
	visits := v.end()
	late := 0
	for _, visit := range visits {
		switch {
		case visit.Outcome == lab.Served:
		case !fault.IsZero() && visit.ended.Sub(fault) > heldFor && visit.began.Sub(fault) < patience/3 &&
			visit.Err != nil && !strings.Contains(visit.Err.Error(), "timeout"):
			late++
		default:
			v.w.Fatalf("%s, %v after the fault: %s", visit.what, visit.began.Sub(fault), visit.Result)
		}
	}
	if late > 0 {
		v.w.Logf("%d of %d connects were refused once the kernel had stopped holding that back", late, len(visits))
	}
}

// awaitEjected waits until status lists just these pods of a Service, each in both families.
// The rules follow a moment later.
func (w *world) awaitEjected(service, cause string, pods ...*lab.Pod) {
	w.Helper()
	var want []string
	line := func(addr netip.Addr, pod, node, cause string) string { return fmt.Sprintln(addr, pod, node, cause) }
	for _, pod := range pods {
		for _, addr := range pod.IPs {
			want = append(want, line(addr, pod.Name, pod.Node.Name, cause))
		}
	}
	slices.Sort(want)
	w.awaitReport(fmt.Sprintf("%q ejected from %s", want, service), func(s reported) bool {
		var got []string
		for _, e := range s.Ejected {
			if e.Service == w.namespace+"/"+service && !e.InUse {
				got = append(got, line(e.Endpoint.Addr(), e.Pod, e.Node, e.Cause))
			}
		}
		slices.Sort(got)
		return slices.Equal(got, want)
	})
}

// revive ends a pod's fault once no connect waits for it any more. A handshake that ends
// just as its conntrack entry is deleted would hang.
func (w *world) revive(pod *lab.Pod, rules ...string) {
	w.Helper()
	for _, addr := range pod.IPs {
		w.eventually(func() error {
			out, err := w.a.Run("conntrack", "-L", "-p", "tcp", "--state", "SYN_SENT", "--dst-nat", "-r", addr.String())
			if strings.Contains(out, "UNREPLIED") {
				return fmt.Errorf("connects wait for %s:\n%s", pod.Name, out)
			}
			return err
		})
	}
	w.must(pod.Filter(rules...))
}

// awaitInquiries waits until failover has had time to reach a verdict, more than once.
func (w *world) awaitInquiries() {
	w.Helper()
	w.awaitSeriesAbove(failoverProbes, w.series(failoverProbes))
	w.awaitChecks(4)
}

// refusalOf returns what a patient client meets.
func refusalOf(from *lab.Namespace, request lab.Request) lab.Result {
	request.Patient, request.Timeout = true, patience
	return from.Ask(request)
}

// failoverTables returns what nft lists of failover on node a.
func (w *world) failoverTables() (tables []string) {
	w.Helper()
	out, err := w.a.Run("nft", "list tables")
	w.must(err)
	return slices.DeleteFunc(strings.Split(out, "\n"), func(l string) bool { return !strings.Contains(l, "failover") })
}
