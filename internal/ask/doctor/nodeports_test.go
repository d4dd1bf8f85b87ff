package doctor

import (
	"errors"
	"fmt"
	"net"
	"os"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/sluice/sluice/internal/plan"
	"github.com/sluice/sluice/test/lab"
)

// createNodePorts makes a Service on 30080/TCP and 30053/UDP, checked on 30999.
func createNodePorts(t *testing.T) {
	service := lab.Service("default", "web", corev1.ServiceTypeLoadBalancer, lab.TCP, lab.UDP)
	service.Spec.Ports[0].NodePort, service.Spec.Ports[1].NodePort = 30080, 30053
	service.Spec.ExternalTrafficPolicy = corev1.ServiceExternalTrafficPolicyLocal
	service.Spec.HealthCheckNodePort = 30999
	createService(t, service)
}

func listen(t *testing.T, network, address string) *net.TCPListener {
	listener, err := net.Listen(network, address)
	must(t, err)
	t.Cleanup(func() { listener.Close() })
	return listener.(*net.TCPListener)
}

func TestEphemeralRange(t *testing.T) {
	createNodePorts(t)
	setSysctl(t, "net.ipv4.ip_local_port_range", "32768 60999")
	expect(t, examine(t, "nodeport-ephemeral"), Pass, "32768-60999")

	setSysctl(t, "net.ipv4.ip_local_port_range", "30080 65000")
	setSysctl(t, "net.ipv4.ip_local_reserved_ports", "8080,9000-9002")
	outcome := examine(t, "nodeport-ephemeral")
	expect(t, outcome, Warn, "ip_local_reserved_ports=8080,9000-9002,30080-30999`")
	expectDetails(t, outcome, "30080/TCP of default/web", "30999/TCP of default/web")
	applyFix(t, outcome)
	expect(t, examine(t, "nodeport-ephemeral"), Pass)
}

func TestPortConflicts(t *testing.T) {
	createNodePorts(t)
	listen(t, "tcp4", ":30053")      // another protocol
	listen(t, "tcp6", "[::1]:30080") // never captured
	held := listen(t, "tcp", ":30999")
	file, err := held.File()
	must(t, err)
	proxy := standIn(t, "sluice")
	proxy.ExtraFiles = []*os.File{file}
	start(t, proxy)
	must(t, errors.Join(file.Close(), held.Close()))
	expect(t, examine(t, "nodeport-conflicts"), Pass, "3 in use")

	listen(t, "tcp4", ":30080")
	udp, err := net.ListenPacket("udp4", "127.0.0.1:30053")
	must(t, err)
	defer udp.Close()
	outcome := examine(t, "nodeport-conflicts")
	expect(t, outcome, Fail)
	expectDetails(t, outcome,
		fmt.Sprintf("30053/UDP of default/web: doctor.test (pid %d) listens on 127.0.0.1", os.Getpid()),
		fmt.Sprintf("30080/TCP of default/web: doctor.test (pid %d) listens on 0.0.0.0", os.Getpid()))
}

func TestAServicesOwnPodOnItsNodePortIsNoConflict(t *testing.T) {
	edge := lab.Service("default", "edge", corev1.ServiceTypeNodePort, lab.TCP)
	edge.Spec.Ports[0].NodePort, edge.Spec.Ports[0].TargetPort = 30443, intstr.FromString("https")
	slice := sliceOf(createService(t, edge), ready)
	listen(t, "tcp4", ":30443")
	expect(t, examine(t, "nodeport-conflicts"), Fail, "SLUICE_NODEPORT_NEVER_HOLD")

	slice.Ports[0].Port = new(int32(30443))
	createSlice(t, slice)
	expect(t, examine(t, "nodeport-conflicts"), Pass, "target ports too: 30443/TCP of default/edge.")
}

func TestAnUnseenListenerMayBeAnUnseenProxy(t *testing.T) {
	createNodePorts(t)
	listen(t, "tcp4", ":30999")
	hideOwner := func(e *exam) {
		table, err := e.sockets()
		for i, l := range table.listeners {
			if l.port.number == 30999 {
				table.listeners[i].inode = 0
			}
		}
		e.sockets = func() (socketTable, error) { return table, err }
	}
	expect(t, examine(t, "nodeport-conflicts", hideOwner), CouldNotCheck, "30999/TCP", "hostPID")
	seeProxy := func(e *exam) { e.mode = plan.ModeIPTables }
	expect(t, examine(t, "nodeport-conflicts", hideOwner, seeProxy), Fail, "a process outside this PID namespace")

	listen(t, "tcp4", ":30080")
	expect(t, examine(t, "nodeport-conflicts", hideOwner), Fail, "1 socket", "30080/TCP")
}

func TestCloseWait(t *testing.T) {
	createNodePorts(t)
	hangUp := func(address string, times int) {
		for range times {
			conn, err := net.Dial("tcp", address)
			must(t, err)
			must(t, conn.Close())
		}
	}
	// Neither listener ever accepts, like kube-proxy's before 1.24.
	deaf := listen(t, "tcp", ":30080")
	listen(t, "tcp", ":8080")
	hangUp("127.0.0.1:8080", 30)
	hangUp("127.0.0.1:30080", 3)
	expect(t, examine(t, "nodeport-close-wait"), Pass)

	hangUp("[::1]:30080", 22)
	must(t, lab.Eventually(t.Context(), time.Minute, func() error {
		outcome := examine(t, "nodeport-close-wait")
		if outcome.Result != Fail || outcome.Details[0] != "30080/TCP of default/web: 25 sockets" {
			return fmt.Errorf("got %+v", outcome)
		}
		return nil
	}))
	must(t, deaf.Close())
	expect(t, examine(t, "nodeport-close-wait"), Pass)
}
