package otherproxy

import (
	"context"
	"errors"
	"io"
	"net/http"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/sluice/sluice/internal/host"
	"github.com/sluice/sluice/internal/host/sockets"
	"github.com/sluice/sluice/internal/plan"
	"github.com/sluice/sluice/pkg/ipfamily"
	"github.com/sluice/sluice/pkg/report"
)

// LockHeader marks the /proxyMode of a Sluice that takes part in the lock.
// Its port is no evidence: it may be this process, or one that waits for it.
const LockHeader = "Sluice-Claim"

const maxAnswer = 32

var (
	defaultMetricsAddress = netip.MustParseAddrPort("127.0.0.1:10249")
	errSilent             = errors.New("the port does not answer")

	client = &http.Client{
		Transport:     &http.Transport{DisableKeepAlives: true},
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}
)

// metricsPorts asks for a kube-proxy where one may serve.
type metricsPorts struct {
	configured string // an address besides the default, or empty
	// last is the proxy that answered last, and socket the inode on which it did.
	last   *report.OtherProxy
	socket uint64
}

// ask takes silence for an answer only from the very socket that has answered before.
// A proxy that is too busy has not left, but a firewall is silent for one that has.
func (m *metricsPorts) ask(ctx context.Context) *report.OtherProxy {
	addresses := []netip.AddrPort{defaultMetricsAddress}
	if address, err := netip.ParseAddrPort(m.configured); err == nil && reachable(address) != defaultMetricsAddress {
		addresses = append(addresses, reachable(address))
	}
	for _, address := range addresses {
		switch mode, err := askMode(ctx, address); {
		case slices.Contains(plan.Modes, mode):
			if listeners := trustedListeners(address); len(listeners) > 0 {
				evidence := "it answers /proxyMode on " + address.String()
				m.last, m.socket = &report.OtherProxy{Name: kubeProxy, Mode: mode, Evidence: evidence}, listeners[0]
				return m.last
			}
		case errors.Is(err, errSilent) && m.last != nil && slices.Contains(trustedListeners(address), m.socket):
			return m.last
		}
	}
	m.last = nil
	return nil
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
	if response.StatusCode != http.StatusOK || response.Header.Get(LockHeader) != "" {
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

// trustedListeners returns the inodes of the sockets that listen on an address. It
// keeps an ordinary user, who can bind the port too, from stopping the proxy.
func trustedListeners(address netip.AddrPort) (inodes []uint64) {
	all, _ := sockets.List() // Without the list there is no evidence.
	for s := range all {
		if s.State == unix.BPF_TCP_LISTEN && s.Inode != 0 && trusted(s.UID) && s.Local.Port() == address.Port() &&
			(s.Local.Addr() == address.Addr() || s.Local.Addr().IsUnspecified()) {
			inodes = append(inodes, s.Inode)
		}
	}
	return inodes
}
