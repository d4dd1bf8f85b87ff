package explain

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/sluice/sluice/internal/effects/probe"
	"github.com/sluice/sluice/pkg/report"
)

// probeParallelism stays well below the usual limit of 1,024 descriptors.
const probeParallelism = 256

// Probe dials, from this process, each TCP endpoint that an answer forwards to.
// It records the results there, and reports whether all of them answered.
func Probe(ctx context.Context, e *report.Explanation, timeout time.Duration) (answered bool) {
	uses := map[netip.AddrPort][]*report.Endpoint{}
	for i := range e.Frontends {
		f := &e.Frontends[i]
		if f.Protocol != "TCP" && len(f.Endpoints) > 0 {
			f.Notes = append(f.Notes, fmt.Sprintf("%s endpoints are not probed", f.Protocol))
			continue
		}
		for j, endpoint := range f.Endpoints {
			uses[endpoint.Address] = append(uses[endpoint.Address], &f.Endpoints[j])
		}
	}
	var dials errgroup.Group
	dials.SetLimit(probeParallelism)
	for address, endpoints := range uses {
		dials.Go(func() error {
			result := dial(ctx, address, timeout)
			for _, endpoint := range endpoints {
				endpoint.Probe = result
			}
			return nil
		})
	}
	_ = dials.Wait() // None returns an error.
	answered = true
	sources := map[string]bool{}
	for _, endpoints := range uses {
		result := endpoints[0].Probe
		answered = answered && result.Result == report.Answered
		if result.From.IsValid() {
			sources[result.From.String()] = true
		}
	}
	if len(sources) > 0 {
		const note = "the probes were dialled from this node (%s), straight to the endpoints. " +
			`A client's path may differ: follow its own connections with "sluice trace %s --from %s"`
		from := strings.Join(slices.Sorted(maps.Keys(sources)), ", ")
		e.Notes = append(e.Notes, fmt.Sprintf(note, from, e.Target, clientOf(e)))
	}
	return answered
}

// clientOf returns the address of the client that was asked about, or a placeholder.
func clientOf(e *report.Explanation) string {
	for _, f := range e.Frontends {
		if f.From.Address.IsValid() && !f.From.Assumed {
			return f.From.Address.String()
		}
	}
	return "CLIENT"
}

// sourceFor returns the address that the routes choose, if there is a route. Connecting a UDP socket sends nothing.
func sourceFor(endpoint netip.AddrPort) netip.Addr {
	conn, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(endpoint))
	if err != nil {
		return netip.Addr{}
	}
	defer conn.Close()
	return conn.LocalAddr().(*net.UDPAddr).AddrPort().Addr().Unmap()
}

func dial(ctx context.Context, endpoint netip.AddrPort, timeout time.Duration) report.Probe {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	began := time.Now()
	err := probe.Handshake(ctx, endpoint)
	result := report.Probe{Result: report.Silent, Seconds: time.Since(began).Seconds(), From: sourceFor(endpoint)}
	switch errno, fromKernel := errors.AsType[unix.Errno](err); {
	case err == nil:
		result.Result = report.Answered
	case errno == unix.ECONNREFUSED, errno == unix.ECONNRESET:
		result.Result = report.Refused
	case !probe.Unanswered(err):
		result.Result, result.Error = report.NotDialled, err.Error()
	case fromKernel:
		result.Error = errno.Error()
	}
	return result
}
