package doctor

import (
	"context"
	"fmt"
	"net"
	"slices"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	netutils "k8s.io/utils/net"
)

const wrongNodeConsequence = "The proxy does not know which endpoints are on this node: " +
	"Services with a Local traffic policy drop their traffic here, " +
	"and their load balancers take the node for empty."

func checkNodeName(ctx context.Context, e *exam) (Outcome, error) {
	if e.nodeNameErr != nil {
		return Outcome{}, e.nodeNameErr
	}
	local, err := net.InterfaceAddrs()
	if err != nil {
		return Outcome{}, fmt.Errorf("list this machine's addresses: %w", err)
	}
	named, err := e.api.node(ctx, e.nodeName)
	missing := apierrors.IsNotFound(err)
	switch {
	case err != nil && !missing:
		return Outcome{}, err
	case !missing && hasAddress(named, local):
		return pass("Node %s exists and has an address of this machine.", e.nodeName), nil
	}
	outcome := Outcome{
		Result:      Fail,
		Finding:     fmt.Sprintf("There is no Node named %q.", e.nodeName),
		Consequence: wrongNodeConsequence,
		Fix: "Start the proxy with --hostname-override set to this node's name in `kubectl get nodes`; " +
			"in a DaemonSet, take it from spec.nodeName.",
	}
	if !missing {
		outcome.Finding = fmt.Sprintf("Node %s has none of this machine's addresses.", e.nodeName)
	}
	nodes, _ := list(ctx, e.api, "Nodes", "", "", newNode) // The fault stands without the suggestion.
	if here := slices.DeleteFunc(nodes, func(n node) bool { return !hasAddress(n, local) }); len(here) == 1 {
		outcome.Finding += fmt.Sprintf(" This machine is Node %s.", here[0].name)
		outcome.Fix = fmt.Sprintf("Start the proxy with --hostname-override=%s; "+
			"in a DaemonSet, take it from spec.nodeName.", here[0].name)
	} else if !missing {
		outcome.Result = Warn // A node behind NAT, or one whose kubelet has yet to report.
		outcome.Consequence = "The name may be another machine's. " + wrongNodeConsequence
	}
	return outcome, nil
}

func hasAddress(n node, local []net.Addr) bool {
	return slices.ContainsFunc(n.addresses, func(a corev1.NodeAddress) bool {
		ip := netutils.ParseIPSloppy(a.Address)
		return slices.ContainsFunc(local, func(l net.Addr) bool {
			prefix, ok := l.(*net.IPNet)
			return ok && prefix.IP.Equal(ip)
		})
	})
}
