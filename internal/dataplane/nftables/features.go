package nftables

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/sluice/sluice/internal/dataplane/nftables/kernel"
	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/plan"
	"github.com/sluice/sluice/pkg/ipfamily"
	"github.com/sluice/sluice/pkg/report"
)

// probe finds out what the kernel can do, by trying Services that need, between
// them, every kind of rule.
func (p *plane) probe(ctx context.Context, node plan.Node) error {
	try := func(scheduler model.Scheduler, service model.Service) error {
		addr := node.Family.Unspecified().Next()
		endpoints := []netip.AddrPort{netip.AddrPortFrom(addr, 2), netip.AddrPortFrom(addr, 3)}
		port := model.Port{
			ServicePort: model.ServicePort{Protocol: model.TCP, Port: 1},
			Cluster:     endpoints, Local: endpoints, Serving: endpoints,
		}
		return p.Try(ctx, node, []*model.Resolved{{
			Service: &service, Scheduler: scheduler,
			ClusterIP: addr, ExternalIPs: []netip.Addr{addr.Next()}, Ports: []model.Port{port},
		}})
	}
	if err := try(model.RoundRobin, model.Service{ExternalLocal: true}); err != nil {
		return err
	}
	if err := try(model.SourceHash, model.Service{}); kernel.ContentAtFault(err) {
		p.layout.NoHash = true
		p.degrade("nft_hash", "the source-hash scheduler picks at random")
	} else if err != nil {
		return err
	}
	// The rules for affinity write to the packet's header, which new kernels forbid in a user namespace.
	err := try(model.Random, model.Service{AffinitySeconds: 1})
	if kernel.ContentAtFault(err) && errors.Is(err, unix.EPERM) && !p.layout.NoHash {
		p.features.AffinityByHash = true
		p.degrade("writes to packet headers in a user namespace",
			"ClientIP affinity is a hash of the client's address, so some clients move when endpoints are added")
		return nil
	}
	return err
}

func (p *plane) degrade(feature, consequence string) {
	p.features.Degraded = append(p.features.Degraded,
		report.Degradation{Family: string(p.table.Family), Feature: feature, Consequence: consequence})
}

// cannotCarry explains why a plane does not open.
func cannotCarry(family ipfamily.Family, err error) error {
	need := "Linux 5.10 or later with nf_tables and its modules for nat, masq, ct, fib, reject and numgen"
	switch {
	case errors.Is(err, unix.ENOMEM), errors.Is(err, unix.ENOBUFS):
		need = "more memory than the kernel has for it now"
	case errors.Is(err, unix.EMSGSIZE):
		need = "a larger socket buffer"
	case errors.Is(err, fs.ErrPermission) && kernel.ContentAtFault(err):
		need = "a kind of rule that this kernel forbids in a user namespace"
	case errors.Is(err, fs.ErrPermission):
		need = "the capability NET_ADMIN, in the user namespace that owns the node's network"
	}
	return fmt.Errorf("the nftables data plane cannot serve %s here; it needs %s: %w", family, need, err)
}
