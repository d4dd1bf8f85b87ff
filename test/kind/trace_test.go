//go:build kind

package kind

import (
	"errors"
	"testing"
)

// trace follows a pod's connections while they are answered, and while a rule drops them as a network policy would.
func (c *cluster) trace(t *testing.T) {
	client := "pod/" + podOn(t, c.worker, "default", "app=pod")
	follow := func() (string, error) {
		out, err := try("kubectl", "sluice", "trace", "svc/single", "--from", client, "--count=1", "--duration=1m")
		t.Logf("kubectl sluice trace: %v\n%s", err, out)
		return out, err
	}
	traffic := flow{c.worker.pod, []string{clusterIP("tcp", singleIP)}}
	underTraffic(t, []flow{traffic}, func() {
		eventually(t, func() error { // On a busy machine a connection may well stall for a second.
			out, err := follow()
			return errors.Join(err, contains(out, "answered by", podOn(t, c.worker, "default", "app=single")))
		})
	})

	rule := func(verb string) {
		run(t, "docker", "exec", c.worker.name, "iptables", verb, "FORWARD", "-s", c.worker.pod.ip, "-p", "tcp",
			"--syn", "-j", "DROP")
	}
	stop := traffic.start(t)
	defer stop()
	rule("-I")
	defer rule("-D")
	out, err := follow()
	if err == nil {
		t.Error("trace exits with 0 for a dropped connection")
	}
	must(t, contains(out, "dropped on this node", "chain FORWARD", "-j DROP"))
}
