package rules

import "github.com/sluice/sluice/internal/model"

// PortChains returns the chains that hold a port's Cluster and Local endpoints.
func PortChains(service model.Name, port model.ServicePort) (cluster, local string) {
	suffix := hash(portID(service, port))
	return ClusterPrefix + suffix, LocalPrefix + suffix
}
