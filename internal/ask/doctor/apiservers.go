package doctor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/sluice/sluice/internal/ask/text"
	"github.com/sluice/sluice/internal/effects/probe"
)

// handshakeLimit leaves time for two retransmitted SYNs.
const handshakeLimit = 4 * time.Second

// controlPlaneLabels mark control-plane nodes, today and before Kubernetes 1.24.
var controlPlaneLabels = []string{"node-role.kubernetes.io/control-plane", "node-role.kubernetes.io/master"}

const staleLeaseFix = "API servers publish one endpoint for each key below /registry/masterleases/ in etcd, " +
	"and a key that lost its lease, as in a restore or a failed upgrade, never expires. " +
	"List them with `etcdctl get --prefix --keys-only /registry/masterleases/`, " +
	"and remove each stale one with `etcdctl del /registry/masterleases/ADDRESS`. " +
	"Editing the EndpointSlice does not last."

func checkAPIServersAnswer(ctx context.Context, e *exam) (Outcome, error) {
	endpoints, err := e.apiServers()
	if err != nil {
		return Outcome{}, err
	}
	if len(endpoints) == 0 {
		return Outcome{
			Result:      Fail,
			Finding:     "The kubernetes Service has no endpoints.",
			Consequence: "No pod can reach the API server by its cluster IP.",
			Fix: "Look for errors of the endpoint reconciler in the API servers' logs, " +
				"and see that --endpoint-reconciler-type is not none.",
		}, nil
	}
	details, err := unanswered(ctx, endpoints)
	return orPass(Outcome{
		Result: Fail,
		Finding: fmt.Sprintf("This node cannot reach %d of the kubernetes Service's %s.", len(details),
			text.Count(len(endpoints), "endpoint")),
		Details: details,
		Consequence: "Pods' requests to the API server fail or time out at random. " +
			"Sluice leaves such an endpoint out while its probes are on " +
			"and another answers; kube-proxy does not.",
		Fix: "If an API server should be there, start it or open the path to it. " +
			"Otherwise its master lease is stale. " + staleLeaseFix,
	}, "Every endpoint of the kubernetes Service answers (%d).", len(endpoints)), err
}

// unanswered describes the endpoints that complete no TCP handshake.
func unanswered(ctx context.Context, endpoints []netip.AddrPort) ([]string, error) {
	limited, cancel := context.WithTimeout(ctx, handshakeLimit)
	defer cancel()
	errs := make([]error, len(endpoints))
	var probes sync.WaitGroup
	for i, endpoint := range endpoints {
		probes.Go(func() { errs[i] = probe.Handshake(limited, endpoint) })
	}
	probes.Wait()
	var details []string
	for i, err := range errs {
		switch {
		case err == nil:
		case ctx.Err() != nil || !probe.Unanswered(err):
			return nil, fmt.Errorf("probe %s: %w", endpoints[i], err)
		default:
			details = append(details, fmt.Sprintf("%s: %v", endpoints[i], cmp.Or(errors.Unwrap(err), err)))
		}
	}
	return details, nil
}

func checkAPIServerCount(ctx context.Context, e *exam) (Outcome, error) {
	endpoints, err := e.apiServers()
	if err != nil {
		return Outcome{}, err
	}
	nodes, owner := map[string]bool{}, map[string]string{}
	for _, label := range controlPlaneLabels {
		labelled, err := list(ctx, e.api, "Nodes", "", label, newNode)
		if err != nil {
			return Outcome{}, err
		}
		for _, n := range labelled {
			nodes[n.name] = true
			for _, a := range n.addresses {
				owner[a.Address] = n.name
			}
		}
	}
	if len(nodes) == 0 {
		return pass("No Node is labelled as control plane, as in a hosted cluster, " +
			"so there is no number to exceed."), nil
	}
	servers := slices.CompactFunc(slices.Clone(endpoints), func(a, b netip.AddrPort) bool {
		return a.Addr() == b.Addr()
	})
	outcome := pass("The kubernetes Service has %s for %s.", text.Count(len(servers), "endpoint"),
		text.Count(len(nodes), "control-plane node"))
	if len(servers) <= len(nodes) {
		return outcome, nil
	}
	for _, server := range servers {
		if owner[server.Addr().String()] == "" {
			outcome.Details = append(outcome.Details,
				fmt.Sprintf("%s is no control-plane node's address", server.Addr()))
		}
	}
	outcome.Result = Warn
	outcome.Consequence = "Unless API servers also run outside the cluster, " +
		"a share of the pods' requests goes to machines that are gone or have another job now."
	outcome.Fix = "Remove the stale master leases. " + staleLeaseFix
	return outcome, nil
}
