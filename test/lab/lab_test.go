package lab

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"
)

func TestMain(m *testing.M) {
	Enter()
	m.Run()
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func newNode(t *testing.T) (*Node, *Namespace) {
	t.Helper()
	cluster, err := NewCluster("node")
	must(t, err)
	t.Cleanup(cluster.Close)
	return cluster.Nodes[0], cluster.Outside
}

// Every other test relies on the client to notice a single dropped SYN.
func TestARetransmittedSYNIsALoss(t *testing.T) {
	node, outside := newNode(t)
	pod, err := node.AddPod("pod")
	must(t, err)
	_, err = pod.Serve(TargetPort)
	must(t, err)

	for _, family := range Families {
		_, err := node.IPTables(NFT, family,
			strings.Fields("-A FORWARD -p tcp --syn -m statistic --mode nth --every 100 --packet 0 -j DROP")...)
		must(t, err)
		request := Request{To: pod.IPs.Port(family, TargetPort), Timeout: time.Minute}
		if got := outside.Ask(request); got.Outcome != Lost || !strings.Contains(got.Err.Error(), "retransmitted") {
			t.Errorf("%s was %s, want it lost to a retransmission", request, got)
		}
		got := outside.Ask(request)
		if got.Backend != "pod" || got.Source != outside.IPs[family] || got.Endpoint != request.To {
			t.Errorf("%s was %s, want the pod to see %s", request, got, outside.IPs[family])
		}
	}
}

// Tests run in parallel, and the children of each have the sockets of all for a moment.
func TestAClosedServersPortsAreFreeWhileOthersFork(t *testing.T) {
	node, _ := newNode(t)
	var forks sync.WaitGroup
	t.Cleanup(forks.Wait)
	for range 4 {
		forks.Go(func() {
			for t.Context().Err() == nil {
				if err := exec.Command("true").Run(); err != nil {
					t.Error(err)
					return
				}
			}
		})
	}
	for range 2000 {
		server, err := node.Serve(TargetPort)
		must(t, err)
		server.Close()
		must(t, node.TryBind("tcp4", TargetPort))
	}
}

func TestAConfigFileMustLeaveConntrackAlone(t *testing.T) {
	node, _ := newNode(t)
	path := filepath.Join(node.Dir, "config")
	for text, allowed := range map[string]bool{
		"conntrack:\n  maxPerCore: 0\n":     true,
		`{"conntrack": {"maxPerCore": 0}}`:  true,
		"conntrack:\n  maxPerCore: 32768\n": false,
		"mode: iptables\n":                  false,
	} {
		must(t, os.WriteFile(path, []byte(text), 0o600))
		_, err := node.StartProxy(ProxyOptions{Binary: "true", Flags: []string{"--config=" + path}})
		if (err == nil) != allowed {
			t.Errorf("%q: got %v, want allowed=%t", text, err, allowed)
		}
	}
}
