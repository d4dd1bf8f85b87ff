package sysctl

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"
)

const (
	netfilter = "proc/sys/" + conntrackPrefix
	limit     = netfilter + "max"
	hashsize  = "sys/module/nf_conntrack/parameters/hashsize"
	online    = "sys/devices/system/cpu/online"
)

type files = map[string]string

func fakeRoot(t *testing.T, content files) Root {
	root := t.TempDir()
	for name, text := range content {
		path := filepath.Join(root, name)
		err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, []byte(text), 0o644))
		if err != nil {
			t.Fatal(err)
		}
	}
	return Root(root)
}

func expectFiles(t *testing.T, root Root, want files) {
	t.Helper()
	for name, text := range want {
		if got, err := os.ReadFile(filepath.Join(string(root), name)); err != nil || string(got) != text {
			t.Errorf("%s = %q (%v), want %q", name, got, err, text)
		}
	}
}

// In the cases below, a value that still ends in a newline was not written.
func TestLimit(t *testing.T) {
	for name, c := range map[string]struct {
		perCore         int
		cpus, before    string
		limit, hashsize string
	}{
		"scales with the machine's CPUs": {32768, "0-5,8-9\n", "65536\n", "262144", "65536"},
		"has a floor":                    {32768, "0\n", "65536\n", "131072", "32768"},
		"has a cap":                      {32768, "0-255\n", "65536\n", "1048576", "262144"},
		"is never lowered":               {32768, "0\n", "2000000\n", "2000000\n", "32768"},
		"0 leaves it alone":              {0, "0\n", "65536\n", "65536\n", "16384\n"},
	} {
		t.Run(name, func(t *testing.T) {
			root := fakeRoot(t, files{online: c.cpus, limit: c.before, hashsize: "16384\n"})
			if err := root.ApplyConntrack(Conntrack{MaxPerCore: c.perCore, Min: 131072}); err != nil {
				t.Fatal(err)
			}
			expectFiles(t, root, files{limit: c.limit, hashsize: c.hashsize})
		})
	}
}

func TestOneFailureDoesNotStopTheRest(t *testing.T) {
	established, closeWait := netfilter+"tcp_timeout_established", netfilter+"tcp_timeout_close_wait"
	udp, stream, liberal := netfilter+"udp_timeout", netfilter+"udp_timeout_stream", netfilter+"tcp_be_liberal"
	root := fakeRoot(t, files{
		hashsize: "1\n", established: "432000\n", closeWait: "3600\n", udp: "30\n", stream: "120\n", liberal: "0\n",
	})
	err := root.ApplyConntrack(Conntrack{
		MaxPerCore: 1, Min: 40000, TCPEstablished: 24 * time.Hour, TCPCloseWait: time.Hour, UDP: time.Millisecond,
		TCPBeLiberal: true,
	})
	if !errors.Is(err, fs.ErrNotExist) || !strings.Contains(err.Error(), "nf_conntrack_max") {
		t.Errorf("error = %v, want one about nf_conntrack_max", err)
	}
	expectFiles(t, root,
		files{hashsize: "10000", established: "86400", closeWait: "3600\n", udp: "1", stream: "120\n", liberal: "1"})
}

func TestGetSetAndOOMScore(t *testing.T) {
	root := fakeRoot(t, files{"proc/sys/" + RouteLocalnet: "0\n", "proc/self/oom_score_adj": "0\n"})
	if err := errors.Join(root.Set(RouteLocalnet, 1), root.SetOOMScoreAdj(-999)); err != nil {
		t.Fatal(err)
	}
	if got, err := root.Get(RouteLocalnet); got != 1 || err != nil {
		t.Errorf("Get = %d, %v, want 1", got, err)
	}
	expectFiles(t, root, files{"proc/self/oom_score_adj": "-999"})
}
