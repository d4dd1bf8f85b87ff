package e2e

import (
	"fmt"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/sluice/sluice/test/lab"
)

// A reload of the firewall takes the nat rules first, and conntrack stops a moment
// later, with the last rule that needs it. So it can see a connection to a held
// port begin, and miss its end.
func TestASourcePortThatWasUsedDuringAFlushWorksAfterIt(t *testing.T) {
	scenario(t, func(w *world) {
		web := w.exposed(ready(w.b1))
		w.startInOneTable()
		requests := nodePort(w.a, web).over(lab.TCP).requests()
		if w.isSluice(w.a) {
			w.awaitChecks(1) // The passes over conntrack at start would also do it.
		}

		w.whileFrozen(func() {
			w.flushFrozen("flush chain TABLE services", "nat")
			var flows []*lab.Flow
			for i, request := range requests {
				request.Timeout = 100 * time.Millisecond
				flow, result := w.outside.Open(request)
				w.Cleanup(flow.Close)
				flows, requests[i].FromPort = append(flows, flow), result.Client.Port()
				if w.isSluice(w.a) && !w.tracksAsEstablished(result.Client.Port()) {
					w.Fatalf("%s did not reach the held port: it was %s", request, result)
				}
			}
			w.turnConntrackOff("mangle", "filter")
			for _, flow := range flows {
				flow.Close()
			}
		})

		w.await(w.outside, nodePort(w.a, web), masqueradedTo(w.b1))
		for _, request := range requests {
			// Asking cannot be repeated, as the first failure would end the entry.
			err := lab.Eventually(w.Context(), patience, func() error {
				if w.tracksAsEstablished(request.FromPort) {
					return fmt.Errorf("the entry of port %d is still there", request.FromPort)
				}
				return nil
			})
			if result := w.outside.Ask(request); result.Outcome != lab.Served {
				w.Errorf("%s was %s: %v", request, result, err)
			}
		}
	})
}

// The reset of a connection that ends during a flush does not reach the pod, under
// any proxy. Once the pod has found that out, the entry that is left does no harm.
func TestASourcePortWhoseResetWasLostInAFlushWorksAfterIt(t *testing.T) {
	scenario(t, func(w *world) {
		web := w.exposed(ready(w.b1))
		w.servers[w.b1].ProbeIdleClients(20 * time.Millisecond)
		w.startInOneTable()
		requests := nodePort(w.a, web).over(lab.TCP).requests()
		var flows []*lab.Flow
		for i, request := range requests {
			flow, result := w.outside.Open(request)
			w.Cleanup(flow.Close)
			w.must(result.Err)
			flows, requests[i].FromPort = append(flows, flow), result.Client.Port()
		}

		w.whileFrozen(func() {
			w.turnConntrackOff(ownedTables...)
			for _, flow := range flows {
				flow.Close()
			}
			w.eventually(func() error {
				open, err := w.b1.Output(exec.Command("ss", "-tnH"))
				if open != "" {
					return fmt.Errorf("the pod still has %s", open)
				}
				return err
			})
		})

		w.await(w.outside, nodePort(w.a, web), masqueradedTo(w.b1))
		for _, request := range requests {
			if !w.tracksAsEstablished(request.FromPort) {
				w.Errorf("the flush left no entry for port %d", request.FromPort)
			}
			if result := w.outside.Ask(request); result.Outcome != lab.Served {
				w.Errorf("%s was %s", request, result)
			}
		}
	})
}

// flushFrozen runs nft commands or flushes tables, whichever the backend has. It
// leaves the xtables lock alone, which a frozen proxy may be holding.
func (w *world) flushFrozen(nftCommands string, tables ...string) {
	w.Helper()
	if w.backend == lab.NFTables {
		w.nft(nftCommands)
		return
	}
	for _, family := range lab.Families {
		cmd := w.a.Command(w.backend.Tool(family, "-restore"))
		cmd.Env = append(cmd.Env, "XTABLES_LOCKFILE="+w.a.LockPath()+".other")
		cmd.Stdin = strings.NewReader("*" + strings.Join(tables, "\nCOMMIT\n*") + "\nCOMMIT\n")
		_, err := w.a.Output(cmd)
		w.must(err)
	}
}

func (w *world) tracksAsEstablished(sourcePort uint16) bool {
	w.Helper()
	entries, err := w.a.Run("conntrack", "-L", "-p", "tcp", "--sport", fmt.Sprint(sourcePort))
	w.must(err)
	return strings.Contains(entries, "ESTABLISHED")
}

// turnConntrackOff flushes tables until a connection through node a leaves no entry there.
// One flush may not do: a child of the frozen proxy can still commit.
func (w *world) turnConntrackOff(tables ...string) {
	w.Helper()
	for _, request := range at(w.a1.IPs, lab.TargetPort).over(lab.TCP).requests() {
		w.eventually(func() error {
			w.flushFrozen("flush table TABLE", tables...)
			flow, result := w.outside.Open(request)
			defer flow.Close()
			if w.tracksAsEstablished(result.Client.Port()) {
				return fmt.Errorf("%s is tracked", request)
			}
			return result.Err
		})
	}
}

// startInOneTable gives the nftables plane its own mode. In another it also has rules
// in iptables, which would keep conntrack going through a flush of its table. So would failover's table.
func (w *world) startInOneTable() {
	w.Helper()
	options := w.options(oftenCompare)
	if w.backend == lab.NFTables {
		options = w.options("--proxy-mode=nftables")
	}
	options.Env = append(options.Env, "SLUICE_FAILOVER=false")
	w.startOn(w.a, options)
}
