package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/sluice/sluice/test/debian"
	"github.com/sluice/sluice/test/lab"
)

// With its iptables backend, firewalld flushes every table when it starts or
// reloads. With its nftables backend it has a table of its own.
func TestBesideFirewalld(t *testing.T) {
	t.Parallel()
	for _, itsBackend := range []string{"iptables", "nftables"} {
		t.Run("with-"+itsBackend, func(t *testing.T) {
			sluiceScenario(t, func(w *world) {
				web := w.service("web", ready(w.a1, w.b1), asNodePort)
				server, err := w.a.Serve(otherPort)
				w.must(err)
				defer server.Close()
				bothWork := func() {
					w.Helper()
					w.await(w.client, clusterIP(web), servedBy(w.a1, w.b1))
					w.await(w.outside, nodePort(w.a, web), masqueradedTo(w.a1, w.b1))
					result := w.outside.Ask(lab.Request{To: w.a.IPs.Port(lab.IPv4, otherPort)})
					if result.Outcome == lab.Served {
						w.Fatalf("a port of the node was %s, want the firewall to close it", result)
					}
				}
				firewall := w.newFirewalld(itsBackend)
				daemon := firewall.start()
				w.start()
				bothWork()

				_, err = firewall.call(firewalldName + ".reload")
				w.must(err)
				bothWork()

				w.must(daemon.Stop())
				firewall.start()
				bothWork()
			})
		})
	}
}

// firewalld is Debian's, with a bus of its own, on node a.
type firewalld struct{ chroot }

const firewalldName = "org.fedoraproject.FirewallD1"

const busConfig = `<busconfig>
  <listen>unix:path=/run/bus</listen>
  <policy context="default"><allow own="*"/><allow send_destination="*"/><allow receive_sender="*"/></policy>
</busconfig>`

func (w *world) newFirewalld(itsBackend string) firewalld {
	w.Helper()
	f := firewalld{w.newChroot(w.a, debian.Neighbours)}
	f.write("etc/bus.conf", busConfig)
	f.write("etc/firewalld/firewalld.conf", "DefaultZone=public\nFirewallBackend="+itsBackend+"\n")
	f.launch("dbus-daemon", "--config-file=/etc/bus.conf", "--nofork")
	w.eventually(func() error {
		_, err := os.Stat(filepath.Join(f.root, "run/bus"))
		return err
	})
	return f
}

// start returns once firewalld's rules are in place.
func (f firewalld) start() *lab.Process {
	f.w.Helper()
	process := f.launch("firewalld", "--nofork", "--nopid", "--log-target=console")
	f.w.eventually(func() error {
		state, err := f.call("org.freedesktop.DBus.Properties.Get", "string:"+firewalldName, "string:state")
		if err == nil && !strings.Contains(state, "RUNNING") {
			return fmt.Errorf("firewalld's state is %s", state)
		}
		return err
	})
	return process
}

// call does what firewall-cmd would, which takes seconds to start.
func (f firewalld) call(methodAndArguments ...string) (string, error) {
	return f.w.a.Output(f.command(append([]string{
		"dbus-send", "--system", "--print-reply", fmt.Sprint("--reply-timeout=", patience.Milliseconds()),
		"--dest=" + firewalldName, "/org/fedoraproject/FirewallD1",
	}, methodAndArguments...)...))
}
