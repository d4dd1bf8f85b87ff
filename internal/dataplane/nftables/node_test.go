package nftables

import (
	"bytes"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"reflect"
	"slices"
	"testing"
	"time"

	"github.com/sluice/sluice/internal/dataplane"
	"github.com/sluice/sluice/internal/dataplane/nftables/kernel"
	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/plan"
	"github.com/sluice/sluice/pkg/ipfamily"
	"github.com/sluice/sluice/test/lab"
)

func TestMain(m *testing.M) {
	lab.Enter()
	m.Run()
}

var policy = plan.Policy{Family: ipfamily.IPv4, Behavior: plan.BehaviorOf(plan.ModeIPTables), MasqueradeBit: 14}

// queue is a dataplane.Queue that a test fills.
type queue struct {
	wanted  map[model.Name]*model.Resolved
	changed []dataplane.Service
	unseen  int
}

func (q *queue) set(services ...*model.Resolved) {
	for _, r := range services {
		q.wanted[r.Service.Name], q.changed, q.unseen = r, append(q.changed, dataplane.Service{Name: r.Service.Name, Resolved: r}), q.unseen+1
	}
}

func (q *queue) Backlog() dataplane.Backlog {
	return dataplane.Backlog{Services: len(q.changed) > 0, Unseen: q.unseen > 0}
}

func (q *queue) Peek() (services []dataplane.Service) {
	services, q.unseen = q.changed[len(q.changed)-q.unseen:], 0
	return services
}

func (q *queue) Take() dataplane.Change {
	change := dataplane.Change{Node: plan.Node{Policy: policy, NodePorts: plan.NodePortAddresses{All: true}}, Services: q.changed}
	q.changed, q.unseen = nil, 0
	return change
}

func (q *queue) Current(name model.Name) *model.Resolved { return q.wanted[name] }
func (*queue) Leaving([]plan.Frontend)                   {}

// faulty is a real session with faults that can be turned on.
type faulty struct {
	*kernel.Session
	// poison makes the kernel itself reject a batch that has this address.
	poison netip.Addr
	// lie reports a failure after each commit.
	lie bool
}

func (f *faulty) spoil(b *kernel.Batch) {
	if open := reflect.ValueOf(b).Elem().FieldByName("open").Bytes(); f.poison.IsValid() && bytes.Contains(open, f.poison.AsSlice()) {
		b.DeleteChain("missing")
	}
}

func (f *faulty) Commit(b *kernel.Batch) (int, error) {
	f.spoil(b)
	transactions, err := f.Session.Commit(b)
	if f.lie && transactions > 0 {
		err = errors.New("injected fault")
	}
	return transactions, err
}

func (f *faulty) Try(b *kernel.Batch) (bool, error) {
	f.spoil(b)
	return f.Session.Try(b)
}

// node has a plane in a namespace of its own, a client, and a pod that answers for all endpoints.
type node struct {
	testing.TB
	*lab.Node
	client  *lab.Pod
	queue   *queue
	session *faulty
	plane   dataplane.Plane
	commit  *dataplane.Commit
}

func newNode(tb testing.TB) *node {
	n := &node{TB: tb, queue: &queue{wanted: map[model.Name]*model.Resolved{}}}
	cluster, err := lab.NewCluster("node")
	n.must(err)
	tb.Cleanup(cluster.Close)
	n.Node = cluster.Nodes[0]
	n.client, err = n.AddPod("client")
	n.must(err)
	pod, err := n.AddPod("endpoints")
	n.must(err)
	_, err = pod.Serve(lab.TargetPort)
	n.must(errors.Join(err, pod.Attract(netip.MustParsePrefix("11.0.0.0/8"))))
	return n
}

func (n *node) must(err error) {
	n.Helper()
	if err != nil {
		n.Fatal(err)
	}
}

// open starts a plane, as a new process would. A sendBuffer of 0 is the default.
func (n *node) open(sendBuffer int) {
	n.Helper()
	driver := &Driver{dial: func() (session, error) {
		s, err := kernel.Dial(sendBuffer)
		n.session = &faulty{Session: s}
		return n.session, err
	}}
	n.must(n.Do(func() (err error) {
		n.plane, err = driver.Open(n.Context(), dataplane.Config{Policy: policy, Queue: n.queue})
		return err
	}))
	n.Cleanup(n.plane.Close)
	n.queue.changed, n.queue.unseen = nil, 0
	n.queue.set(slices.Collect(maps.Values(n.queue.wanted))...)
	_, err := n.plane.Adopt(n.Context())
	n.must(err)
}

// until is the loop: it writes until a result passes a test.
func (n *node) until(done func(dataplane.Result) bool) dataplane.Result {
	n.Helper()
	for deadline := time.Now().Add(time.Minute); time.Now().Before(deadline); {
		at, ok := n.plane.Due(time.Now())
		if !ok || at.After(deadline) {
			break
		}
		time.Sleep(time.Until(at))
		result := n.plane.Write(n.Context())
		if result.Commit != nil {
			n.commit = result.Commit
		}
		if done(result) {
			return result
		}
	}
	n.Fatal("the plane did not come to the expected write")
	return dataplane.Result{}
}

func committed(r dataplane.Result) bool { return r.Commit != nil }

func (n *node) write(services ...*model.Resolved) dataplane.Result {
	n.Helper()
	n.queue.set(services...)
	return n.until(committed)
}

func address(first byte, number int) netip.Addr {
	return netip.AddrFrom4([4]byte{first, byte(number >> 16), byte(number >> 8), byte(number)})
}

func pod(number int) netip.Addr { return address(11, 0x500000+number) }

// service returns the Service of that number, with the pods of those numbers, which must ascend.
func service(number int, pods ...int) *model.Resolved {
	port := model.Port{ServicePort: model.ServicePort{Protocol: model.TCP, Port: 80}}
	for _, p := range pods {
		port.Cluster = append(port.Cluster, netip.AddrPortFrom(pod(p), uint16(lab.TargetPort)))
	}
	port.Serving = port.Cluster
	return &model.Resolved{
		Service: &model.Service{
			Name: model.Name{Namespace: "ns", Name: fmt.Sprint("s", number)}, Ports: []model.ServicePort{port.ServicePort},
		},
		ClusterIP: address(12, 1+number), Ports: []model.Port{port},
	}
}

func span(first, count int) (numbers []int) {
	for i := range count {
		numbers = append(numbers, first+i)
	}
	return numbers
}

// spread counts where connections to a Service go. The zero address counts refusals.
func (n *node) spread(number, connections int) map[netip.Addr]int {
	n.Helper()
	counts := map[netip.Addr]int{}
	for range connections {
		result := n.client.Ask(lab.Request{To: netip.AddrPortFrom(address(12, 1+number), 80)})
		if result.Outcome != lab.Refused {
			n.must(result.Err)
		}
		counts[result.Endpoint.Addr()]++
	}
	return counts
}

// expect wants a Service served by these pods, or refused without any.
func (n *node) expect(number int, pods ...int) {
	n.Helper()
	want := []netip.Addr{{}}
	if len(pods) > 0 {
		want = nil
	}
	for _, p := range pods {
		want = append(want, pod(p))
	}
	if got := slices.SortedFunc(maps.Keys(n.spread(number, 30*len(want))), netip.Addr.Compare); !slices.Equal(got, want) {
		n.Errorf("Service %d leads to %v, want %v", number, got, want)
	}
}
