package takeover

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"strings"

	"github.com/sluice/sluice/internal/dataplane/iptables/rules"
	"github.com/sluice/sluice/internal/dataplane/sensor"
	"github.com/sluice/sluice/internal/dataplane/takeover/ipvs"
	"github.com/sluice/sluice/internal/host"
	"github.com/sluice/sluice/internal/host/ipset"
	"github.com/sluice/sluice/internal/host/localroute"
	"github.com/sluice/sluice/pkg/ipfamily"
	"github.com/sluice/sluice/pkg/iptrestore"
	"github.com/sluice/sluice/pkg/report"
)

// nftablesBackend is the Backend of the nftables data plane.
const nftablesBackend = "nftables"

// InUse says where the running proxy keeps its rules.
type InUse struct {
	// Backend is "nft", "legacy" or "nftables".
	Backend string
	// IPVS is set if IPVS is in use too: by kube-proxy, or for a drain.
	IPVS bool
}

// leftover is a place with Service rules that nobody maintains.
type leftover struct {
	report.Leftover
	// retire spares the mode's part in the firewall, in one backend.
	retire func(ctx context.Context, firewall iptrestore.Backend) error
}

var ipvsLeftover = report.Leftover{
	Where:  "IPVS (" + host.IPVSLink + ")",
	Remedy: "run sluice --cleanup on this node and restart the proxy, or reboot it",
}

// Leftovers returns the Service rules that are not in use. The kernel still obeys
// them, and they grow stale. It takes no lock and creates no table.
func Leftovers(ctx context.Context, inUse InUse) ([]report.Leftover, error) {
	var all []report.Leftover
	var failures []error
	for _, family := range ipfamily.All() {
		found, err := findLeftovers(ctx, inUse.Backend, family)
		failures = append(failures, err)
		for _, l := range found {
			all = append(all, l.Leftover)
		}
	}
	if !inUse.IPVS {
		found, err := ipvs.Find()
		failures = append(failures, err)
		if found {
			all = append(all, ipvsLeftover)
		}
	}
	return all, errors.Join(failures...)
}

func findLeftovers(ctx context.Context, inUse string, family ipfamily.Family) (found []leftover, err error) {
	for _, backend := range host.Backends {
		if string(backend) == inUse {
			continue
		}
		err = errors.Join(err, inBackend(ctx, backend, family, func(kernel *iptrestore.Kernel) error {
			has, err := hasServiceChains(ctx, kernel)
			if has {
				found = append(found, leftover{
					report.Leftover{
						Where: fmt.Sprintf("iptables-%s (%s)", backend, family),
						Remedy: fmt.Sprintf("run sluice --cleanup --iptables-backend=%s on this node, or reboot it",
							backend),
					},
					func(ctx context.Context, firewall iptrestore.Backend) error {
						chains := serviceChains()
						if backend == firewall {
							chains = withoutFirewall(chains)
						}
						// The two backends share the sets.
						if err := retireChains(ctx, kernel, chains); err != nil || inUse != nftablesBackend {
							return err
						}
						return destroyClientSets(family)
					},
				})
			}
			return err
		}))
	}
	has, lookErr := host.HasNftablesTable(family)
	if has && inUse != nftablesBackend {
		table := host.NftablesTable(family)
		found = append(found, leftover{
			report.Leftover{
				Where:  "nftables table " + table,
				Remedy: "run nft delete table " + table + " on this node, or reboot it",
			},
			func(context.Context, iptrestore.Backend) error { return deleteNftablesTable(family) },
		})
	}
	return found, errors.Join(err, lookErr)
}

// destroyClientSets destroys the ipsets in which the iptables plane keeps affinity.
func destroyClientSets(family ipfamily.Family) error {
	return ipset.Destroy(func(name string) bool { return strings.HasPrefix(name, rules.ClientSetPrefix(family)) })
}

// Cleanup removes the Service rules of Sluice and of kube-proxy, in every mode
// and both families. Given a backend, it removes only that one's iptables rules.
// Virtual services in exclude stay.
func Cleanup(ctx context.Context, only iptrestore.Backend, exclude []netip.Prefix) error {
	var failures []error
	if only == "" {
		failures = append(failures, ipvs.RemoveServices(exclude))
	}
	for _, family := range ipfamily.All() {
		if only == "" { // Before their guards go.
			failures = append(failures, localroute.EndLease(family))
		}
		for _, backend := range host.Backends {
			if only != "" && backend != only {
				continue
			}
			if err := inBackend(ctx, backend, family, func(kernel *iptrestore.Kernel) error {
				return errors.Join(remove(ctx, kernel, serviceChains()), remove(ctx, kernel, ipvsChains()))
			}); err != nil {
				failures = append(failures, fmt.Errorf("clean %s on the %s backend: %w", family, backend, err))
			}
		}
		if only == "" {
			failures = append(failures, deleteNftablesTable(family), destroyClientSets(family), sensor.Remove(family))
		}
	}
	if only == "" {
		failures = append(failures, ipvs.RemoveRest())
	}
	return errors.Join(failures...)
}
