package api

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"k8s.io/client-go/rest"
)

func TestOtherServersAreTriedOnlyIfTheyMustProveWhoTheyAre(t *testing.T) {
	t.Setenv("KUBERNETES_SERVICE_HOST", "10.96.0.1")
	t.Setenv("KUBERNETES_SERVICE_PORT", "443")
	const host = "https://api.sluice.test"
	none, proxy := http.ProxyURL(nil), http.ProxyURL(&url.URL{Scheme: "http", Host: "proxy.sluice.test"})
	own := []string{"", pastRules}
	for name, c := range map[string]struct {
		config rest.Config
		want   []string
	}{
		"verified":  {rest.Config{Host: host, Proxy: none}, []string{"", pastRules, "192.0.2.1:6443", throughService}},
		"insecure":  {rest.Config{Host: host, Proxy: none, TLSClientConfig: rest.TLSClientConfig{Insecure: true}}, own},
		"plain":     {rest.Config{Host: "http://api.sluice.test", Proxy: none}, own},
		"via proxy": {rest.Config{Host: host, Proxy: proxy}, own},
	} {
		f := NewFailover(&c.config, "", nil)
		f.servers.add(netip.MustParseAddrPort("192.0.2.1:6443"))
		var got []string
		for _, w := range f.ways(httptest.NewRequest(http.MethodGet, c.config.Host, nil)) {
			got = append(got, w.via)
		}
		if got = slices.Compact(got); !slices.Equal(got, c.want) {
			t.Errorf("%s: the ways are %q, want %q", name, got, c.want)
		}
	}
}

func TestASearchPassesOverServersThatAreSilentOrNotReady(t *testing.T) {
	answering := func(status int) way {
		server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			w.WriteHeader(status)
		}))
		t.Cleanup(server.Close)
		return way{fmt.Sprint(status), func(ctx context.Context, network, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, network, server.Listener.Addr().String())
		}}
	}
	over := make(chan struct{})
	defer close(over)
	silent := way{"silent", func(context.Context, string, string) (net.Conn, error) {
		<-over
		return nil, net.ErrClosed
	}}
	f := NewFailover(&rest.Config{Host: "http://api.sluice.test", Proxy: http.ProxyURL(nil)}, "", nil)
	found := f.search(t.Context(), []way{silent, answering(500), answering(200)})
	if found == nil || found.via != "200" {
		t.Errorf("found %+v, want the server that is ready", found)
	}
}

func TestRememberedServersCountOnlyForTheSameKubeconfigAddress(t *testing.T) {
	file, server := filepath.Join(t.TempDir(), "run", "servers"), netip.MustParseAddrPort("[2001:db8::1]:6443")
	loadServers(file, "https://a").add(server)
	if got := loadServers(file, "https://a").all(); !slices.Equal(got, []netip.AddrPort{server}) {
		t.Errorf("the next run knows %v, want %v", got, server)
	}
	if got := loadServers(file, "https://b").all(); len(got) != 0 {
		t.Errorf("a run for another cluster knows %v", got)
	}
}

func TestADamagedListOfServersIsReportedAndReplaced(t *testing.T) {
	const host, whole = "https://a", `{"host":"https://a","servers":["192.0.2.1:6443"]}`
	file, server := filepath.Join(t.TempDir(), "servers"), netip.MustParseAddrPort("192.0.2.2:6443")
	for _, text := range []string{"", whole[:40], "// note\n" + whole, `{"host":"https://a","servers":["api:6443"]}`} {
		if err := os.WriteFile(file, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
		s := &servers{file: file, host: host}
		if err := s.load(); err == nil || len(s.all()) > 0 {
			t.Errorf("%q: got %v, and the error %v", text, s.all(), err)
		}
		s.add(server)
		if got := loadServers(file, host).all(); !slices.Equal(got, []netip.AddrPort{server}) {
			t.Errorf("%q: the next run knows %v, want %v", text, got, server)
		}
	}
}
