package e2e

import (
	"testing"
)

func TestClusterIP(t *testing.T) {
	scenario(t, func(w *world) {
		web := w.service("web", ready(w.a1, w.b1))
		w.start()

		w.expect(w.client, clusterIP(web), servedBy(w.a1, w.b1))
		w.expect(w.a.Namespace, clusterIP(web), masqueradedTo(w.a1, w.b1))
		w.expect(w.outside, clusterIP(web), masqueradedTo(w.a1, w.b1))
		w.expect(w.client, at(clusterIP(web).ips, 81), unserved)

		w.setEndpoints(web, ready(w.a2, w.b1, w.b2)...)
		w.settle()
		w.expect(w.client, clusterIP(web), servedBy(w.a2, w.b1, w.b2))

		np := w.service("np", nil, asNodePort)
		w.settle()
		w.expect(w.client, clusterIP(np), refused)
		w.expect(w.outside, clusterIP(np), refused)
		w.expect(w.a.Namespace, clusterIP(np), refused)
		w.expect(w.outside, nodePort(w.a, np), refused)
		w.expect(w.client, nodePort(w.a, np), refused)
		w.expect(w.a.Namespace, nodePort(w.a, np), refused)
	})
}
