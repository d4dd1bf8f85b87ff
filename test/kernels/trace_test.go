//go:build kernels

package kernels

import (
	"encoding/json"
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/sluice/sluice/internal/ask/result"
	"github.com/sluice/sluice/test/lab"
)

// Linux 5.10 cannot remove a table with its maker, so trace must add none there, and go by counters.
func TestTraceNamesARuleAndLeavesNothing(t *testing.T) {
	w := newWorld(t, planes[0])
	web := w.put(w.newService("web"), w.b1)
	w.start()
	client, to := w.client.IPs[lab.IPv4].String(), web.clusterIP.ips.Port(lab.IPv4, web.clusterIP.port)
	_, err := w.a.IPTables(w.backend, lab.IPv4, "-I", "FORWARD", "-s", client, "-j", "DROP")
	w.must(err)
	start := func() *lab.Process {
		cmd := w.a.Command(sluice, "trace", to.String(), "--from", client, "--count=1", "--duration=1h", "-o", "json")
		trace, err := w.a.Start(cmd, w.a.Dir)
		w.must(err)
		t.Cleanup(trace.Kill)
		w.eventually(func() error {
			if !strings.HasPrefix(trace.Log(), "Waiting") {
				return fmt.Errorf("trace has not begun: %s", trace.Log())
			}
			return nil
		})
		return trace
	}

	trace := start()
	w.client.Ask(lab.Request{To: to, Timeout: time.Millisecond})
	_, err = trace.Wait(patience)
	w.must(err)
	_, out, _ := strings.Cut(trace.Log(), "\n")
	var got result.Trace
	w.must(json.Unmarshal([]byte(out), &got))
	if got.Verdict != result.Dropped || len(got.Outcomes[0].Rules) != 1 ||
		got.Outcomes[0].Rules[0].Text != "-s "+client+"/32 -j DROP" ||
		got.Outcomes[0].ByCounters != (os.Getenv("SLUICE_TEST_LINUX") == "5.10") {
		t.Errorf("want the rule that drops the client, got %s", out)
	}

	start().Kill()
	w.eventually(func() error {
		if tables := w.run("nft", "list tables"); strings.Contains(tables, "sluice-trace") {
			return fmt.Errorf("a killed trace has left a table:\n%s", tables)
		}
		return nil
	})
}
