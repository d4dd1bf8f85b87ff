package proxier

import (
	"context"
	"flag"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	"go.uber.org/goleak"
	"k8s.io/klog/v2"
	"pgregory.net/rapid"

	"github.com/sluice/sluice/internal/host/nstest"
	"github.com/sluice/sluice/pkg/iptrestore"
	"github.com/sluice/sluice/pkg/serving"
)

func TestMain(m *testing.M) {
	nstest.Enter()
	// Each check runs the real kernel. -rapid.seed and -rapid.checks override these.
	for name, value := range map[string]string{"rapid.seed": "1", "rapid.checks": "12", "rapid.nofailfile": "true"} {
		if err := flag.Set(name, value); err != nil {
			fmt.Println(err)
			os.Exit(1)
		}
	}
	goleak.VerifyTestMain(m)
}

var testConfig = Config{Options: serving.Options{
	NodeName: "here", MasqueradeBit: 14, LocalhostNodePorts: true,
	ClusterCIDRs: []netip.Prefix{netip.MustParsePrefix("10.244.0.0/16"), netip.MustParsePrefix("fd00:244::/32")},
}}

// start runs a Proxier until the returned function is called.
func start(t rapid.TB, config Config) (p *Proxier, stop func()) {
	ctx, cancel := context.WithCancel(klog.NewContext(context.Background(), klog.Logger{}))
	p, err := New(ctx, config)
	if err != nil {
		t.Fatal(err)
	}
	done := make(chan error)
	go func() { done <- p.Run(ctx) }()
	return p, func() {
		cancel()
		if err := <-done; err != nil {
			t.Error(err)
		}
	}
}

func await(t rapid.TB, p *Proxier, condition func(Status) bool) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); !condition(p.Status()); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("still waiting: %+v", p.Status())
		}
	}
}

func idle(s Status) bool {
	for _, f := range s.Families {
		if f.Backoff != nil || f.Pending > 0 {
			return false
		}
	}
	return s.Synced
}

// saved returns both families' chains and rules, with the chains sorted.
func saved(t rapid.TB, backend iptrestore.Backend) []string {
	var lines []string
	for _, program := range []string{"iptables", "ip6tables"} {
		out, err := exec.Command(program + "-" + string(backend) + "-save").Output()
		if err != nil {
			t.Fatal(err)
		}
		table := ""
		for line := range strings.Lines(string(out)) {
			switch words := strings.Fields(line); {
			case line[0] == '*':
				table = program + words[0]
			case line[0] == ':' && words[1] == "-":
				lines = append(lines, table+words[0]+" exists")
			case line[0] == '-':
				lines = append(lines, table+":"+line[len("-A "):])
			}
		}
	}
	slices.SortStableFunc(lines, func(a, b string) int {
		return strings.Compare(strings.Fields(a)[0], strings.Fields(b)[0])
	})
	return lines
}
