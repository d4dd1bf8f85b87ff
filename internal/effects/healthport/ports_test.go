package healthport

import (
	"errors"
	"io"
	"net"
	"net/http"
	"net/netip"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	"go.uber.org/goleak"
	"k8s.io/apimachinery/pkg/types"

	"github.com/sluice/sluice/internal/host/nstest"
)

func TestMain(m *testing.M) { nstest.Main(m) }

var (
	web    = types.NamespacedName{Namespace: "shop", Name: "web"}
	cart   = types.NamespacedName{Namespace: "shop", Name: "cart"}
	client = &http.Client{Transport: &http.Transport{DisableKeepAlives: true}}
)

func newPorts(t *testing.T, config PortsConfig, address string) *Ports {
	if config.ProxyHealthy == nil {
		config.ProxyHealthy = func() bool { return true }
	}
	p := NewPorts(t.Context(), config)
	p.SetAddresses([]netip.Addr{netip.MustParseAddr(address)})
	t.Cleanup(p.Close)
	return p
}

func expect(t *testing.T, address string, code int, part string) http.Header {
	t.Helper()
	response, err := client.Get("http://" + address + "/any/path")
	if err != nil {
		t.Fatal(err)
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	if err != nil || response.StatusCode != code || !strings.Contains(string(body), part) {
		t.Fatalf("%s = %d %q (%v), want %d with %q", address, response.StatusCode, body, err, code, part)
	}
	return response.Header
}

func expectRefused(t *testing.T, address string) {
	t.Helper()
	if _, err := net.Dial("tcp", address); !errors.Is(err, syscall.ECONNREFUSED) {
		t.Fatalf("connect to %s: %v, want a refusal", address, err)
	}
}

func TestPortAnswers(t *testing.T) {
	var stuck atomic.Bool
	p := newPorts(t, PortsConfig{Network: "tcp4", ProxyHealthy: func() bool { return !stuck.Load() }}, "0.0.0.0")
	p.Set(web, 31000, 2)
	header := expect(t, "127.0.0.1:31000", 200,
		"{\n\t\"service\": {\n\t\t\"namespace\": \"shop\",\n\t\t\"name\": \"web\"\n\t},\n\t\"localEndpoints\": "+
			"2,\n\t\"serviceProxyHealthy\": true\n}")
	if got := header.Get("X-Load-Balancing-Endpoint-Weight"); got != "2" {
		t.Errorf("weight = %q, want 2", got)
	}
	stuck.Store(true)
	expect(t, "127.0.0.1:31000", 503, `"serviceProxyHealthy": false`)
	stuck.Store(false)
	p.Set(web, 31000, 0)
	expect(t, "127.0.0.1:31000", 503, `"localEndpoints": 0`)
	p.Set(web, 31001, 1)
	p.Delete(31000)
	expectRefused(t, "127.0.0.1:31000")
	expect(t, "127.0.0.1:31001", 200, "web")
	p.Delete(31001)
	expectRefused(t, "127.0.0.1:31001")
}

func TestPortPassesToAnotherService(t *testing.T) {
	before := goleak.IgnoreCurrent()
	p := newPorts(t, PortsConfig{Network: "tcp4"}, "0.0.0.0")
	p.Set(web, 31000, 1)
	for range 50 {
		p.Set(cart, 31000, 1)
		expect(t, "127.0.0.1:31000", 200, "cart")
		p.Delete(31000)
		p.Set(web, 31000, 1)
		expect(t, "127.0.0.1:31000", 200, "web")
	}
	p.Set(cart, 31001, 1)
	p.Set(web, 31001, 1)
	p.Set(cart, 31000, 1)
	expect(t, "127.0.0.1:31000", 200, "cart")
	expect(t, "127.0.0.1:31001", 200, "web")
	p.Close()
	goleak.VerifyNone(t, before)
}

func TestAddressesAndFamilies(t *testing.T) {
	v4, v6 := newPorts(t, PortsConfig{Network: "tcp4"}, "127.0.0.2"), newPorts(t, PortsConfig{Network: "tcp6"}, "::")
	v4.Set(web, 31000, 1)
	v6.Set(web, 31000, 0)
	expect(t, "127.0.0.2:31000", 200, "web")
	expect(t, "[::1]:31000", 503, "web")
	expectRefused(t, "127.0.0.1:31000")
	v4.SetAddresses([]netip.Addr{netip.MustParseAddr("127.0.0.2"), netip.IPv4Unspecified()})
	expect(t, "127.0.0.1:31000", 200, "web")
	v4.SetAddresses([]netip.Addr{netip.MustParseAddr("127.0.0.1")})
	expect(t, "127.0.0.1:31000", 200, "web")
	expectRefused(t, "127.0.0.2:31000")
}

func TestBusyPortIsReportedOnceAndRetried(t *testing.T) {
	rival, err := net.Listen("tcp4", "127.0.0.1:31000")
	if err != nil {
		t.Fatal(err)
	}
	var reports []error
	p := newPorts(t, PortsConfig{Network: "tcp4", OnListenError: func(_ types.NamespacedName, _ uint16, err error) {
		reports = append(reports, err)
	}}, "0.0.0.0")
	p.Set(web, 31000, 1)
	p.Retry()
	p.Set(web, 31000, 3)
	if len(reports) != 1 || !errors.Is(reports[0], syscall.EADDRINUSE) {
		t.Errorf("reports = %v, want one EADDRINUSE", reports)
	}
	p.Set(cart, 31000, 3)
	if len(reports) != 2 {
		t.Errorf("reports = %v, want another for the port's next Service", reports)
	}
	rival.Close()
	p.Retry()
	expect(t, "127.0.0.1:31000", 200, `"localEndpoints": 3`)
}

func TestLargeHeadersAreRefused(t *testing.T) {
	newPorts(t, PortsConfig{Network: "tcp4"}, "0.0.0.0").Set(web, 31000, 1)
	expect(t, "127.0.0.1:31000/"+strings.Repeat("x", 40<<10), http.StatusRequestHeaderFieldsTooLarge, "")
}
