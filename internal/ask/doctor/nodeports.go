package doctor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"k8s.io/utils/cpuset"

	"github.com/sluice/sluice/internal/ask/checkup"
	"github.com/sluice/sluice/internal/ask/running"
	"github.com/sluice/sluice/internal/ask/text"
)

// closeWaitPile is more half-closed connections than a working server has at once.
const closeWaitPile = 10

var errOwnerUnseen = errors.New("the listener is outside this PID namespace, and may be the proxy, " +
	"which is not visible either")

// nodePorts maps each NodePort and health-check port to its Service.
func (e *exam) nodePorts() (map[port]string, error) {
	services, err := e.services()
	ports := map[port]string{}
	for _, s := range services {
		for _, p := range s.nodePorts {
			ports[p] = s.name
		}
	}
	return ports, err
}

func sortedPorts[V any](m map[port]V) []port {
	return slices.SortedFunc(maps.Keys(m), func(a, b port) int {
		return cmp.Or(a.number-b.number, cmp.Compare(a.protocol, b.protocol))
	})
}

func checkEphemeralRange(_ context.Context, e *exam) (Outcome, error) {
	ports, portsErr := e.nodePorts()
	span, spanErr := e.proc.SysctlInts("net.ipv4.ip_local_port_range")
	reserved, err := e.reservedPorts()
	if err := cmp.Or(portsErr, spanErr, err); err != nil {
		return Outcome{}, err
	}
	if len(span) != 2 {
		return Outcome{}, fmt.Errorf("net.ipv4.ip_local_port_range is %v, not two ports", span)
	}
	var details []string
	var exposed []int
	for _, p := range sortedPorts(ports) {
		if span[0] <= p.number && p.number <= span[1] && !reserved.Contains(p.number) {
			details, exposed = append(details, fmt.Sprintf("%s of %s", p, ports[p])), append(exposed, p.number)
		}
	}
	if len(details) == 0 {
		return pass("No NodePort can be handed out as an ephemeral port (%d-%d).", span[0], span[1]), nil
	}
	return Outcome{
		Result: Warn,
		Finding: fmt.Sprintf("The ephemeral range %d-%d includes %s.", span[0], span[1],
			text.Count(len(details), "unreserved NodePort")),
		Details: details,
		Consequence: "While no proxy holds such a port, the kernel may give it to a program on the node, " +
			"whose incoming traffic then goes to the Service.",
		Fix: fmt.Sprintf("Reserve the API server's whole --service-node-port-range, "+
			"or at least run `sysctl -w net.ipv4.ip_local_reserved_ports=%s`.",
			strings.TrimPrefix(reserved.String()+","+portSpan(exposed), ",")),
	}, nil
}

// reservedPorts reads a list such as "8080,30000-32767", which is the kernel's
// format for sets of CPUs too.
func (e *exam) reservedPorts() (cpuset.CPUSet, error) {
	list, err := e.proc.SysctlStrings("net.ipv4.ip_local_reserved_ports")
	if err != nil {
		return cpuset.New(), err
	}
	return cpuset.Parse(strings.Join(list, ""))
}

func portSpan(sorted []int) string {
	first, last := sorted[0], sorted[len(sorted)-1]
	if first == last {
		return strconv.Itoa(first)
	}
	return fmt.Sprintf("%d-%d", first, last)
}

// ownTargets returns the NodePorts that are also a target port of their own Service.
// A listener there is that Service's pod on the host's network. Without the slices
// there are none, and such a listener counts as a conflict.
func (e *exam) ownTargets(nodePorts map[port]string) map[port]bool {
	targets := map[port]bool{}
	endpointSlices, _ := e.slices() // The checks of slices report the failure.
	for _, slice := range endpointSlices {
		for _, p := range slice.ports {
			if nodePorts[p] == slice.service {
				targets[p] = true
			}
		}
	}
	return targets
}

func checkPortConflicts(_ context.Context, e *exam) (Outcome, error) {
	ports, portsErr := e.nodePorts()
	sockets, err := e.sockets()
	if err := cmp.Or(portsErr, err); err != nil {
		return Outcome{}, err
	}
	targets := e.ownTargets(ports)
	owners, ownersErr := socketOwners(e.proc)
	var details []string
	var unseen error
	for _, l := range sockets.listeners {
		service, isNodePort := ports[l.port]
		// No rule ever captures traffic to ::1.
		if !isNodePort || targets[l.port] || l.address == netip.IPv6Loopback() {
			continue
		}
		who := "a process outside this PID namespace"
		switch owner, known := owners[l.inode]; {
		case known && isProxy(owner):
			continue
		case known:
			who = running.Describe(owner)
		case ownersErr != nil:
			return Outcome{}, fmt.Errorf("tell whether the proxy or another process listens on %s: %w", l.port,
				ownersErr)
		case e.mode == "":
			unseen = fmt.Errorf("tell who listens on %s: %w", l.port, errOwnerUnseen)
			continue
		}
		details = append(details, fmt.Sprintf("%s of %s: %s listens on %s", l.port, service, who, l.address))
	}
	if len(details) == 0 {
		return noConflict(ports, targets), unseen
	}
	slices.Sort(details)
	return Outcome{
		Result:  Fail,
		Finding: fmt.Sprintf("Other processes have %s on NodePorts.", text.Count(len(details), "socket")),
		Details: details,
		Consequence: "That process's clients reach the Service instead. " +
			"On a health-check port it is the other way round: the process answers the load balancer. " +
			"Sluice leaves the socket to a process that had it first, also while that restarts, " +
			"and never holds a port in SLUICE_NODEPORT_NEVER_HOLD.",
		Fix: "Move the process or the Service to another port. On the node, `ss -tulpn` names every listener.",
	}, nil
}

func noConflict(nodePorts map[port]string, ownTargets map[port]bool) Outcome {
	if len(ownTargets) == 0 {
		return pass("No other process listens on a NodePort (%d in use).", len(nodePorts))
	}
	var list []string
	for _, p := range sortedPorts(ownTargets) {
		list = append(list, fmt.Sprintf("%s of %s", p, nodePorts[p]))
	}
	return pass("No other process listens on a NodePort (%d in use). "+
		"Sluice leaves to a pod on the host's network those that are target ports too: %s.",
		len(nodePorts), strings.Join(checkup.Abridge(list), ", "))
}

func checkCloseWait(_ context.Context, e *exam) (Outcome, error) {
	ports, portsErr := e.nodePorts()
	sockets, err := e.sockets()
	var details []string
	for _, p := range sortedPorts(ports) {
		if n := sockets.closeWait[p]; n >= closeWaitPile {
			details = append(details, fmt.Sprintf("%s of %s: %d sockets", p, ports[p], n))
		}
	}
	return orPass(Outcome{
		Result:  Fail,
		Finding: fmt.Sprintf("CLOSE_WAIT sockets have piled up on %s.", text.Count(len(details), "NodePort")),
		Details: details,
		Consequence: "Connections bypassed the rules and ended at a listener that never answers. " +
			"TCP health checks pass there while clients hang.",
		Fix: "Restart the listener (`ss -tlpn` names it; kube-proxy before 1.24 is one), " +
			"and see with `sluice explain PORT` that the port has rules.",
	}, "No NodePort has a pile of CLOSE_WAIT sockets."), cmp.Or(portsErr, err)
}
