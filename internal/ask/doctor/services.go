package doctor

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/sluice/sluice/internal/ask/text"
)

// finalizerPatience is longer than a cloud takes to remove a load balancer.
const finalizerPatience = 5 * time.Minute

// servicesWithSlices returns the Services, and the slices under each one's name.
func (e *exam) servicesWithSlices() ([]service, map[string][]endpointSlice, error) {
	services, err := e.services()
	endpointSlices, slicesErr := e.slices()
	byService := map[string][]endpointSlice{}
	for _, s := range endpointSlices {
		byService[s.service] = append(byService[s.service], s)
	}
	return services, byService, cmp.Or(err, slicesErr)
}

func checkEmptyServices(_ context.Context, e *exam) (Outcome, error) {
	services, byService, err := e.servicesWithSlices()
	var details []string
	for _, s := range services {
		if !s.exposed || !s.deleted.IsZero() {
			continue
		}
		listed, usable := 0, 0
		for _, slice := range byService[s.name] {
			if !slice.predates(s) {
				listed, usable = listed+slice.endpoints, usable+slice.usable
			}
		}
		switch {
		case listed == 0:
			details = append(details, fmt.Sprintf("%s (%s): no endpoints", s.name, s.kind))
		case usable == 0:
			details = append(details,
				fmt.Sprintf("%s (%s): %s, none ready", s.name, s.kind, text.Count(listed, "endpoint")))
		}
	}
	return orPass(Outcome{
		Result:      Warn,
		Finding:     "No endpoint serves " + text.Count(len(details), "NodePort or LoadBalancer Service") + ".",
		Details:     details,
		Consequence: "Connections to them are refused, and their load balancers mark every node as down.",
		Fix: "Compare the selector in `kubectl -n NAMESPACE describe service NAME` with the pods' labels and " +
			"readiness, or delete the Service if it is unused.",
	}, "Every NodePort and LoadBalancer Service has an endpoint."), err
}

// checkTargetPorts relies on the EndpointSlice controller, which lists a pod that
// lacks the named port in a slice without that port.
func checkTargetPorts(_ context.Context, e *exam) (Outcome, error) {
	services, byService, err := e.servicesWithSlices()
	var details []string
	for _, s := range services {
		for _, p := range s.namedTargets {
			var selected, found bool
			for _, slice := range byService[s.name] {
				if slice.endpoints > 0 && !slice.predates(s) {
					selected, found = true, found || slices.Contains(slice.portNames, p.Name)
				}
			}
			if selected && !found {
				details = append(details,
					fmt.Sprintf("%s: no pod has a %s port named %q", s.name, p.Protocol, p.TargetPort.StrVal))
			}
		}
	}
	return orPass(Outcome{
		Result:      Warn,
		Finding:     fmt.Sprintf("No pod has the targetPort of %s.", text.Count(len(details), "Service port")),
		Details:     details,
		Consequence: "Connections to them are refused, though the pods are ready.",
		Fix: "Give a container's port that name, " +
			"or change the Service's targetPort to a name or number that the pods have.",
	}, "Some pod has each named targetPort."), err
}

func checkFinalizers(_ context.Context, e *exam) (Outcome, error) {
	services, err := e.services()
	var details []string
	for _, s := range services {
		if age := e.now().Sub(s.deleted); !s.deleted.IsZero() && age >= finalizerPatience {
			details = append(details, fmt.Sprintf("%s: deleted %s ago, waits for %s", s.name, age.Round(time.Minute),
				strings.Join(s.finalizers, ", ")))
		}
	}
	return orPass(Outcome{
		Result:  Warn,
		Finding: fmt.Sprintf("A finalizer holds up the deletion of %s.", text.Count(len(details), "Service")),
		Details: details,
		Consequence: "Such a Service keeps its name, addresses, NodePorts and rules on every node, " +
			"and its namespace cannot be deleted.",
		Fix: "Repair the controller that owns the finalizer. " +
			"If it is gone for good, remove the load balancer by hand, then run " +
			"`kubectl -n NAMESPACE patch service NAME --type=merge -p '{\"metadata\":{\"finalizers\":null}}'`.",
	}, "No Service has waited %.0f minutes for a finalizer.", finalizerPatience.Minutes()), err
}

func checkOrphanedSlices(_ context.Context, e *exam) (Outcome, error) {
	endpointSlices, slicesErr := e.slices()
	services, err := e.services()
	byName := make(map[string]service, len(services))
	for _, s := range services {
		byName[s.name] = s
	}
	var details []string
	for _, slice := range endpointSlices {
		switch s, exists := byName[slice.service]; {
		case !exists:
			details = append(details, fmt.Sprintf("%s: there is no Service %s", slice.name, slice.service))
		case slice.predates(s):
			details = append(details, fmt.Sprintf("%s: belongs to an earlier Service %s", slice.name, slice.service))
		}
	}
	return orPass(Outcome{
		Result:  Warn,
		Finding: fmt.Sprintf("Deleted Services left %s behind.", text.Count(len(details), "EndpointSlice")),
		Details: details,
		Consequence: "A new Service of the same name can inherit the old addresses, " +
			"which other pods may have by now. " +
			"Sluice leaves out an earlier Service's slices once the new one has a slice of its own; " +
			"kube-proxy never does.",
		Fix: "Run `kubectl -n NAMESPACE delete endpointslice NAME`. " +
			"If more appear, look at kube-controller-manager's garbage collector.",
	}, "Every EndpointSlice has its Service."), cmp.Or(slicesErr, err)
}
