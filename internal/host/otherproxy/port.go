package otherproxy

import (
	"context"
	"errors"
	"io"
	"net/http"
	"net/netip"
	"slices"

	"github.com/sluice/sluice/internal/host"
	"github.com/sluice/sluice/internal/plan"
	"github.com/sluice/sluice/pkg/ipfamily"
	"github.com/sluice/sluice/pkg/report"
)

// ClaimHeader marks the /proxyMode of a Sluice that takes part in the claim.
// Its port is no evidence: it may be this process, or one that waits for it.
const ClaimHeader = "Sluice-Claim"

const maxAnswer = 32

var (
	defaultMetricsAddress = netip.MustParseAddrPort("127.0.0.1:10249")
	errSilent             = errors.New("the port is open, but does not answer")

	client = &http.Client{
		Transport:     &http.Transport{DisableKeepAlives: true},
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}
)

func askMetricsPorts(ctx context.Context, configured string) (*report.OtherProxy, error) {
	addresses := []netip.AddrPort{defaultMetricsAddress}
	if address, err := netip.ParseAddrPort(configured); err == nil && reachable(address) != defaultMetricsAddress {
		addresses = append(addresses, reachable(address))
	}
	var failures []error
	for _, address := range addresses {
		mode, err := askMode(ctx, address)
		if slices.Contains(plan.Modes, mode) && hasTrustedListener(address) {
			return &report.OtherProxy{Name: kubeProxy, Mode: mode, Evidence: "it answers /proxyMode on " + address.String()}, nil
		}
		failures = append(failures, err)
	}
	return nil, errors.Join(failures...)
}

// reachable turns a wildcard address into loopback.
func reachable(address netip.AddrPort) netip.AddrPort {
	switch {
	case !address.Addr().IsUnspecified():
		return address
	case ipfamily.Of(address.Addr()) == ipfamily.IPv6:
		return netip.AddrPortFrom(netip.IPv6Loopback(), address.Port())
	}
	return netip.AddrPortFrom(defaultMetricsAddress.Addr(), address.Port())
}

func askMode(ctx context.Context, address netip.AddrPort) (string, error) {
	if !isOwnAddress(address.Addr()) { // A configuration that all nodes share may name one of them.
		return "", nil
	}
	ctx, cancel := context.WithTimeout(ctx, answerTimeout)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://"+address.String()+"/proxyMode", nil)
	if err != nil {
		return "", err
	}
	response, err := client.Do(request)
	if errors.Is(err, context.DeadlineExceeded) {
		return "", errSilent
	} else if err != nil {
		return "", err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK || response.Header.Get(ClaimHeader) != "" {
		return "", nil
	}
	mode, err := io.ReadAll(io.LimitReader(response.Body, maxAnswer))
	return string(mode), err
}

func isOwnAddress(addr netip.Addr) bool {
	if addr.IsLoopback() {
		return true
	}
	own, _ := host.Addresses(ipfamily.Of(addr)) // What cannot be listed is not asked.
	return slices.Contains(own, addr)
}

// hasTrustedListener keeps an ordinary user, who can bind the port too, from
// stopping the proxy.
func hasTrustedListener(address netip.AddrPort) bool {
	sockets, _ := host.Sockets() // Without the list there is no evidence.
	return slices.ContainsFunc(sockets, func(s host.Socket) bool {
		return s.Listening && trusted(s.UID) && s.Local.Port() == address.Port() &&
			(s.Local.Addr() == address.Addr() || s.Local.Addr().IsUnspecified())
	})
}
