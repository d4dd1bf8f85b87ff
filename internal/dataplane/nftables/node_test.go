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

// faulty is a real session with faults that can be turned on.
type faulty struct {
	*kernel.Session
	// poison makes the kernel itself reject a batch that has this address.
	poison netip.Addr
	// lie reports a failure after each commit.
	lie bool
}

func (f *faulty) spoil(b *kernel.Batch) {
	open := reflect.ValueOf(b).Elem().FieldByName("open").Bytes()
	if f.poison.IsValid() && bytes.Contains(open, f.poison.AsSlice()) {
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
	session *faulty
	plane   dataplane.Plane
	// plan is what is wanted, and change what the kernel may lack of it.
	plan   *plan.Plan
	change dataplane.Change
}

func newNode(tb testing.TB) *node {
	n := &node{TB: tb, plan: plan.New(plan.Node{Policy: policy, NodePorts: plan.NodePortAddresses{All: true}})}
	n.change = newChange()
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
		n.plane, err = driver.Open(n.Context(), policy)
		return err
	}))
	n.Cleanup(n.plane.Close)
	for name := range n.plan.Services() {
		n.change.Services[name] = true
	}
	_, err := n.plane.Read(n.Context())
	n.must(err)
}

func newChange() dataplane.Change {
	return dataplane.Change{Services: map[model.Name]bool{}, Frontends: map[plan.Frontend]bool{}}
}

func (n *node) set(services ...*model.Resolved) {
	for _, r := range services {
		n.plan.Set(r.Service.Name, r)
		n.change.Services[r.Service.Name] = true
	}
}

// written is one write that worked.
type written struct {
	dataplane.Cost
	dataplane.Applied
}

// pending returns the change that the next write is to make.
func (n *node) pending() dataplane.Change {
	n.change.Plan = n.plan.Snapshot()
	for _, f := range n.plan.Touched() {
		n.change.Frontends[f] = true
	}
	return n.change
}

// apply makes one attempt to write.
func (n *node) apply() (written, error) {
	n.must(n.plane.Lock(n.Context(), 0))
	applied, err := n.plane.Apply(n.Context(), n.pending())
	if err == nil {
		n.change = newChange()
	}
	return written{n.plane.Unlock(), applied}, err
}

func (n *node) write(services ...*model.Resolved) written {
	n.Helper()
	n.set(services...)
	result, err := n.apply()
	n.must(err)
	return result
}

func (n *node) try(services ...*model.Resolved) error {
	return n.plane.Try(n.Context(), n.plan.Node, services)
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
			Name:  model.Name{Namespace: "ns", Name: fmt.Sprint("s", number)},
			Ports: []model.ServicePort{port.ServicePort},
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
	got := slices.SortedFunc(maps.Keys(n.spread(number, 30*len(want))), netip.Addr.Compare)
	if !slices.Equal(got, want) {
		n.Errorf("Service %d leads to %v, want %v", number, got, want)
	}
}
