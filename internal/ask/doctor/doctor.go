// Package doctor examines a node and its cluster for the faults that break
// Services. Its checks are independent, change nothing, and need no running proxy.
package doctor

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/prometheus/procfs"
	discoveryv1 "k8s.io/api/discovery/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/sluice/sluice/internal/ask/running"
	"github.com/sluice/sluice/pkg/iptrestore"
)

// check looks for one fault. An error means that it could not tell, whatever the Outcome.
type check struct {
	name string
	run  func(context.Context, *exam) (Outcome, error)
}

var checks = []check{
	{"other-proxy", checkOtherProxy},
	{"iptables", onIPTables(checkVersion)},
	{"kernel-matches", checkMatches},
	{"backend", onIPTables(checkBackend)},
	{"leftover-rules", checkLeftovers},
	{"ipvs-rollback", checkRollback},
	{"xtables-lock", onIPTables(checkLock)},
	{"node-name", checkNodeName},
	{"forwarding", checkForwarding},
	{"firewall-policy", checkFirewallPolicy},
	{"bridge-netfilter", checkBridge},
	{"conntrack-fill", checkConntrack},
	{"nodeport-ephemeral", checkEphemeralRange},
	{"nodeport-conflicts", checkPortConflicts},
	{"nodeport-close-wait", checkCloseWait},
	{"service-endpoints", checkEmptyServices},
	{"service-target-ports", checkTargetPorts},
	{"service-finalizers", checkFinalizers},
	{"orphaned-slices", checkOrphanedSlices},
	{"apiserver-reachable", checkAPIServersAnswer},
	{"apiserver-count", checkAPIServerCount},
}

// Names lists the checks in the order of a report.
func Names() []string {
	names := make([]string, len(checks))
	for i, c := range checks {
		names[i] = c.name
	}
	return names
}

// exam is one run: the settings, and what several checks need, read once and
// only if one of them asks.
type exam struct {
	settings
	proc procfs.FS
	api  apiClient
	now  func() time.Time

	backend    func() (iptrestore.Backend, error)
	services   func() ([]service, error)
	slices     func() ([]endpointSlice, error)
	apiServers func() ([]netip.AddrPort, error)
	sockets    func() (socketTable, error)
}

// Run runs the named checks, or all if none is named, side by side. A check
// that gets no answer in time reports that it could not check.
func Run(ctx context.Context, overrides Overrides, apiTimeout time.Duration, names ...string) (Report, error) {
	if err := overrides.validate(); err != nil {
		return Report{}, err
	}
	proc, err := procfs.NewDefaultFS()
	if err != nil {
		return Report{}, err
	}
	return newExam(ctx, discoverSettings(ctx, overrides), proc, apiTimeout).run(ctx, names)
}

func newExam(ctx context.Context, s settings, proc procfs.FS, apiTimeout time.Duration) *exam {
	e := &exam{settings: s, proc: proc, api: newAPIClient(s.restConfig, apiTimeout), now: time.Now}
	e.backend = sync.OnceValues(func() (iptrestore.Backend, error) { return e.findBackend(ctx) })
	e.slices = sync.OnceValues(func() ([]endpointSlice, error) {
		return list(ctx, e.api, "EndpointSlices", "", discoveryv1.LabelServiceName, newEndpointSlice)
	})
	e.services = sync.OnceValues(func() ([]service, error) { return list(ctx, e.api, "Services", "", "", newService) })
	e.apiServers = sync.OnceValues(func() ([]netip.AddrPort, error) { return e.api.apiServers(ctx) })
	e.sockets = sync.OnceValues(readSockets)
	return e
}

func (e *exam) run(ctx context.Context, names []string) (Report, error) {
	for _, name := range names {
		if !slices.Contains(Names(), name) {
			return Report{}, fmt.Errorf("there is no check %q; the checks are %s", name, strings.Join(Names(), ", "))
		}
	}
	chosen := slices.DeleteFunc(slices.Clone(checks), func(c check) bool {
		return len(names) > 0 && !slices.Contains(names, c.name)
	})
	report := Report{Node: e.nodeName, SettingsFrom: e.origin, Checks: make([]Outcome, len(chosen))}
	var running sync.WaitGroup
	for i, c := range chosen {
		running.Go(func() {
			outcome, err := c.run(ctx, e)
			if err != nil {
				outcome = couldNotCheck(err)
			}
			outcome.Check = c.name
			report.Checks[i] = outcome
		})
	}
	running.Wait()
	return report, nil
}

func couldNotCheck(err error) Outcome {
	outcome := Outcome{
		Result:      CouldNotCheck,
		Finding:     err.Error(),
		Consequence: "The fault that this check looks for may be there unseen.",
		Fix:         "Remove that cause and run the check again.",
	}
	switch {
	case apierrors.IsForbidden(err), apierrors.IsUnauthorized(err):
		outcome.Finding = "No permission: " + outcome.Finding
		outcome.Fix = "Use credentials that are bound to the ClusterRole system:node-proxier: " +
			"run in the proxy's pod, or give --kubeconfig."
	case errors.Is(err, fs.ErrPermission):
		outcome.Finding = "No permission: " + outcome.Finding
		outcome.Fix = "Run as root on the node, or through `kubectl exec` in the proxy's pod."
	case errors.Is(err, errOwnerUnseen):
		outcome.Fix = "Run on the node, in a pod with hostPID, or through `kubectl exec` in the proxy's pod."
	case errors.Is(err, running.ErrNoCluster):
		outcome.Fix = "Give --kubeconfig, set KUBECONFIG, or run in the proxy's pod."
	case errors.Is(err, context.DeadlineExceeded):
		outcome.Fix = "Find out why the API server does not answer, or raise --timeout."
	}
	return outcome
}
