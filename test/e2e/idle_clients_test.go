package e2e

import (
	"bufio"
	"net"
	"net/http"
	"path/filepath"
	"testing"

	"github.com/sluice/sluice/test/lab"
)

func TestIdleClientsDoNotStopWrites(t *testing.T) {
	backendScenario(t, lab.NFT, func(w *world) {
		const clients = 1500
		web := w.service("web", ready(w.a1), asLoadBalancer, externalLocal)
		options := w.options()
		options.Launcher = []string{"prlimit", "--nofile=1024:1024"}
		proxy := w.startOn(w.a, options)
		w.expectHealthCheck(web, http.StatusOK, 1)
		w.awaitCommand(0, "healthy", "status")
		before, err := proxy.Descriptors()
		w.must(err)

		for _, port := range []int32{10256, 10249, web.Spec.HealthCheckNodePort} {
			for range clients {
				conn := w.send(port, "GET /healthz HTTP/1.1\r\nHost: node\r\n\r\n")
				response, err := http.ReadResponse(bufio.NewReader(conn), nil)
				w.must(err)
				w.must(response.Body.Close())
			}
		}
		for range clients { // These never ask anything.
			conn, err := net.Dial("unix", filepath.Join(w.a.Dir, "admin.sock"))
			w.must(err)
			w.Cleanup(func() { conn.Close() })
		}
		w.awaitCommand(0, "healthy", "status")
		const pools, size, slack = 4, 32, 32
		if after, err := proxy.Descriptors(); err != nil || after > before+pools*size+slack {
			w.Errorf("the clients took the proxy from %d descriptors to %d: %v", before, after, err)
		}

		w.setEndpoints(web, w.a2.Endpoint)
		w.await(w.client, clusterIP(web), servedBy(w.a2))
		w.must(w.a.ExpectStatus(lab.HealthURL+"/livez", http.StatusOK))
		w.expectHealthCheck(web, http.StatusOK, 1)
	})
}
