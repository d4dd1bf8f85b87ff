package e2e

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/sluice/sluice/test/lab"
)

// send opens a connection to one of the proxy's servers on node a, and writes text.
func (w *world) send(port int32, text string) net.Conn {
	w.Helper()
	var conn net.Conn
	w.must(w.a.Do(func() (err error) {
		conn, err = net.Dial("tcp", loopback.Port(lab.IPv4, port).String())
		return err
	}))
	w.Cleanup(func() { conn.Close() })
	w.must(conn.SetDeadline(time.Now().Add(patience)))
	_, err := io.WriteString(conn, text)
	w.must(err)
	return conn
}

func TestServersLimitHeadersAndSilence(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		web := w.service("web", ready(w.a1), asLoadBalancer, externalLocal)
		w.start()

		const opening = "GET /healthz HTTP/1.1\r\nHost: node\r\n"
		silent := map[int32]net.Conn{}
		for _, port := range []int32{10256, 10249, web.Spec.HealthCheckNodePort} {
			silent[port] = w.send(port, opening)
			large := w.send(port, opening+"Padding: "+strings.Repeat("x", 40<<10)+"\r\n\r\n")
			response, err := http.ReadResponse(bufio.NewReader(large), nil)
			w.must(err)
			response.Body.Close()
			if response.StatusCode != http.StatusRequestHeaderFieldsTooLarge {
				w.Errorf("port %d answers a large header with %s", port, response.Status)
			}
		}
		for port, conn := range silent {
			if _, err := io.ReadAll(conn); err != nil {
				w.Errorf("port %d did not hang up on a silent client: %v", port, err)
			}
		}
	})
}

func TestHealthCheckNodePortsKeepToTheNodePortAddresses(t *testing.T) {
	scenario(t, func(w *world) {
		web := w.service("web", ready(w.a1), asLoadBalancer, externalLocal)
		w.start("--nodeport-addresses=primary")
		w.settle()

		w.expectHealthCheck(web, http.StatusOK, 1)
		elsewhere := at(w.a.Gateway, web.Spec.HealthCheckNodePort).over(lab.TCP)
		w.must(tally(burst(w.client, elsewhere, 2)).Only(lab.Refused))
	})
}

func TestABusyHealthCheckNodePortIsAnEventOnItsService(t *testing.T) {
	scenario(t, func(w *world) {
		web := w.service("web", ready(w.a1), asLoadBalancer, externalLocal, singleStack(lab.IPv4))
		other, err := w.a.Bind("tcp4", web.Spec.HealthCheckNodePort)
		w.must(err)
		defer other.Close()
		w.start()

		w.eventually(func() error {
			events, err := controlPlane.Client.EventsV1().Events(w.namespace).List(w.Context(), metav1.ListOptions{})
			w.must(err)
			var got string
			for _, e := range events.Items {
				got = fmt.Sprint(e.Regarding.Kind, " ", e.Regarding.Name, " ", e.Type, " ", e.Reason, " ", e.Action)
			}
			if want := "Service web Warning FailedToStartServiceHealthcheck Listen"; got != want {
				return fmt.Errorf("the last event is %q, want %q", got, want)
			}
			return nil
		})
		w.expect(w.outside, nodePort(w.a, web).only(lab.IPv4), servedBy(w.a1))
	})
}
