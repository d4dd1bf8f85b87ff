package nftables

import (
	"encoding/binary"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"github.com/sluice/sluice/internal/dataplane"
	"github.com/sluice/sluice/internal/dataplane/nftables/kernel"
	"github.com/sluice/sluice/internal/host/nfnetlink"
	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/plan"
	"github.com/sluice/sluice/test/lab"
)

// procFields returns the columns of each line of a file in /proc/net.
func (n *node) procFields(name string) (lines [][]string) {
	text, err := n.ReadProc("thread-self/net/" + name)
	n.must(err)
	for line := range strings.Lines(text) {
		lines = append(lines, strings.Fields(line))
	}
	return lines
}

func (n *node) dialNetfilter(groups uint32) (conn *netlink.Conn) {
	n.must(n.Do(func() (err error) {
		conn, err = netlink.Dial(unix.NETLINK_NETFILTER, &netlink.Config{Groups: groups})
		return err
	}))
	n.Cleanup(func() { n.must(conn.Close()) })
	return conn
}

// Any listener multiplies the kernel's memory for every program's commits.
func TestNothingListensToEvents(t *testing.T) {
	n := newNode(t)
	listeners := func() (count int) {
		for _, socket := range n.procFields("netlink") {
			if protocol, groups := socket[1], socket[3]; protocol == "12" && groups != "00000000" {
				count++
			}
		}
		return count
	}
	n.open(0)
	n.write(service(0, 1))
	n.check()
	if got := listeners(); got != 0 {
		t.Errorf("%d netfilter sockets listen", got)
	}
	n.dialNetfilter(1 << (unix.NFNLGRP_NFTABLES - 1))
	if listeners() != 1 {
		t.Error("a listener does not show")
	}
}

func TestTransactionsAreBoundedAndKeepFrontendsWorking(t *testing.T) {
	const services, each, bound = 30, 1000, 12_000
	n := newNode(t)
	n.open(0)
	write := func(first int) written {
		for i := range services {
			n.set(service(i, span(first, each)...))
		}
		return n.write()
	}
	write(0)
	request := lab.Request{To: netip.AddrPortFrom(service(services/2).ClusterIP, 80)}
	traffic := n.client.Traffic(request, time.Millisecond)
	result := write(each)
	if changes := dataplane.Total(result.Written); changes < 2*bound || changes > result.Transactions*bound {
		t.Errorf("%d changes took %d transactions", changes, result.Transactions)
	}
	n.must(traffic.Stop().Only(lab.Served))
}

// holdPacket leaves a packet in NFQUEUE, and returns whether it is still there.
func (n *node) holdPacket() (held func() bool) {
	const config = 2 // NFQNL_MSG_CONFIG
	attributes, err := netlink.MarshalAttributes([]netlink.Attribute{
		{Type: 1, Data: []byte{1, 0, 0, 0}},    // NFQA_CFG_CMD: bind
		{Type: 2, Data: []byte{0, 0, 0, 0, 1}}, // NFQA_CFG_PARAMS: copy no payload
	})
	n.must(err)
	request := nfnetlink.Request(unix.NFNL_SUBSYS_QUEUE, config, unix.AF_UNSPEC, unix.NLM_F_ACK, attributes)
	binary.BigEndian.PutUint16(request.Data[2:], 7)
	_, err = n.dialNetfilter(0).Execute(request)
	n.must(err)
	_, err = n.IPTables(lab.NFT, lab.IPv4, strings.Fields(
		"-A OUTPUT -p udp --dport 9 -m conntrack --ctstate NEW -j NFQUEUE --queue-num 7")...)
	n.must(err)
	_, err = n.Run("bash", "-c", "echo > /dev/udp/127.0.0.1/9")
	n.must(err)
	held = func() bool { return n.procFields("netfilter/nfnetlink_queue")[0][2] == "1" }
	if !held() {
		n.Fatal("the packet is not in the queue")
	}
	return held
}

func TestAnotherProgramsQueuedPacketsStay(t *testing.T) {
	n := newNode(t)
	held := n.holdPacket()
	after := func(what string) {
		if !held() {
			t.Fatalf("%s dropped the packet", what)
		}
	}
	bad := service(0x3579, 2)
	n.set(service(0, 1), bad)
	n.open(0)
	after("the trial at the start")

	n.session.poison = bad.ClusterIP
	if _, err := n.apply(); err == nil || n.try(bad) == nil || n.try() != nil {
		t.Fatal("the kernel does not reject just the one Service")
	}
	n.session.poison = netip.Addr{}
	n.write()
	after("a rejected first write, or the search for its cause")

	n.nft("flush table TABLE")
	n.check()
	n.write()
	after("a repair")

	n.open(0)
	n.write()
	after("a restart")
}

// starved is a session that fails each commit and trial.
type starved struct {
	session
	errno unix.Errno
}

func (s starved) Commit(*kernel.Batch) (int, error) {
	return 1, &nfnetlink.Rejection{Errno: s.errno, Object: "set service-ips"}
}

func (s starved) Try(*kernel.Batch) (bool, error) {
	return true, &nfnetlink.Rejection{Errno: s.errno, Object: "set service-ips"}
}

func TestALackOfMemoryBlamesNoService(t *testing.T) {
	n := newNode(t)
	n.open(0)
	p := n.plane.(*plane)
	for errno, want := range map[unix.Errno]dataplane.Cause{
		unix.ENOMEM: dataplane.System, unix.ENOBUFS: dataplane.System, unix.EINVAL: dataplane.Rejected,
	} {
		n.write(service(0, 1))
		p.session = starved{n.session, errno}
		n.set(service(0, 1, 2))
		_, err := n.apply()
		for _, err := range []error{err, n.try(service(0, 1, 2))} {
			if err == nil || dataplane.CauseOf(err) != want {
				t.Errorf("%v gave %v, want the cause %s", errno, err, want)
			}
		}
		p.session = n.session
		n.write()
		n.expect(0, 1, 2)
	}
}

// In a user namespace, a chain can be too long for the socket.
func TestAChainTooLongForTheSocketIsTheServicesFault(t *testing.T) {
	n := newNode(t)
	wide := service(0, 1)
	wide.LoadBalancerIPs, wide.RestrictsSources = []netip.Addr{address(13, 1)}, true
	for i := range 2000 {
		wide.SourceRanges = append(wide.SourceRanges, netip.PrefixFrom(address(14, 2*i), 32))
	}
	n.set(wide, service(1, 2))
	n.open(100 << 10)
	_, err := n.apply()
	for _, err := range []error{err, n.try(wide)} {
		if dataplane.CauseOf(err) != dataplane.Rejected || !strings.Contains(err.Error(), "net.core.wmem_max") {
			t.Errorf("got %v, want a rejection that names the sysctl", err)
		}
	}
	n.write(wide.WithoutEndpoints())
	n.expect(1, 2)
}

func TestEndpointsInInlineMapsAreAdopted(t *testing.T) {
	n := newNode(t)
	const chain, external = "service-ULMVA6XW-ns/s0/tcp/http", "external-ULMVA6XW-ns/s0/tcp/http"
	n.nft(strings.Join([]string{
		"add table TABLE",
		"add map TABLE service-ips { type ipv4_addr . inet_proto . inet_service : verdict; }",
		"add chain TABLE " + chain,
		"add chain TABLE " + external,
		"add rule TABLE " + external + " goto " + chain,
		"add rule TABLE " + chain + " meta l4proto tcp dnat ip addr . port to numgen random mod 2 " +
			"map { 0 : 11.0.0.2 . 8080, 1 : 11.0.0.1 . 81 }",
		"add element TABLE service-ips { 12.0.0.1 . tcp . 80 : goto " + chain + " }",
		"add element TABLE service-ips { 13.0.0.1 . tcp . 80 : goto " + external + " }",
	}, "; "))
	n.open(0)
	got, err := n.plane.Read(t.Context())
	n.must(err)
	endpoints := []netip.AddrPort{netip.MustParseAddrPort("11.0.0.1:81"), netip.MustParseAddrPort("11.0.0.2:8080")}
	want := map[plan.Frontend][]netip.AddrPort{
		{Addr: address(12, 1), Port: 80, Protocol: model.TCP}: endpoints,
		{Addr: address(13, 1), Port: 80, Protocol: model.TCP}: endpoints,
	}
	if diff := cmp.Diff(want, got.Endpoints, cmpopts.EquateComparable(netip.AddrPort{})); diff != "" {
		t.Errorf("adopted (-want +got):\n%s", diff)
	}
}
