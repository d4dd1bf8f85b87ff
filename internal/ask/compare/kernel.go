package compare

import (
	"context"
	"errors"
	"fmt"
	"net/netip"

	"github.com/sluice/sluice/internal/ask/running"
	"github.com/sluice/sluice/internal/config"
	"github.com/sluice/sluice/internal/host/nfnetlink"
	"github.com/sluice/sluice/internal/plan"
	"github.com/sluice/sluice/pkg/ipfamily"
	"github.com/sluice/sluice/pkg/iptrestore"
)

// kernelRules is what kube-proxy has put into the kernel for one IP family.
type kernelRules interface {
	// frontends returns those that the rules name, in any order and perhaps twice.
	frontends(*plan.Plan) ([]plan.Frontend, error)
	// follow says what becomes of a new client's connection. Its To and From.Addr are set.
	follow(plan.Connection) (Fate, error)
}

// kernel reads the rules of one mode.
type kernel struct {
	mode string
	// backend is for the iptables and ipvs modes, exclude for ipvs, and the rest for nftables.
	backend iptrestore.Backend
	exclude []netip.Prefix
	conn    nfnetlink.Conn
	tables  map[ipfamily.Family]*nftRules
}

func openKernel(ctx context.Context, settings *config.Settings) (k *kernel, err error) {
	k = &kernel{mode: string(settings.Config.Mode), exclude: settings.IPVSExcludeCIDRs}
	if k.mode == plan.ModeNFTables {
		k.tables = map[ipfamily.Family]*nftRules{}
		return k, k.conn.Open()
	}
	k.backend, err = running.Backend(ctx)
	if err != nil {
		return nil, fmt.Errorf("find kube-proxy's rules: %w", err)
	}
	return k, nil
}

func (k *kernel) close() { _ = k.conn.Close() }

func (k *kernel) where() string {
	return map[string]string{
		plan.ModeIPTables: "iptables-" + string(k.backend), plan.ModeNFTables: "nftables", plan.ModeIPVS: "IPVS",
	}[k.mode]
}

// read returns the rules as they are now. They need serve only the wanted
// frontends, which are sorted, unless that is nil.
func (k *kernel) read(ctx context.Context, node *plan.Node, wanted []plan.Frontend) (_ kernelRules, err error) {
	switch table := k.tables[node.Family]; {
	case k.mode == plan.ModeIPTables:
		return readIPTables(ctx, k.backend, node, wanted)
	case k.mode == plan.ModeIPVS:
		return readIPVS(node, k.exclude)
	case table != nil && len(table.hooks) > 0:
		table.forget()
	default:
		k.tables[node.Family], err = readNFTables(&k.conn, node)
	}
	return k.tables[node.Family], errors.Join(err, ctx.Err())
}
