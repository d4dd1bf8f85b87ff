package planes

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/sluice/sluice/internal/dataplane"
	"github.com/sluice/sluice/internal/host/nstest"
	"github.com/sluice/sluice/pkg/iptrestore"
)

func TestMain(m *testing.M) { nstest.Main(m) }

// choose returns the backend that was opened, or "" if Choose failed. Each attempt
// to open iptables meets the next of the faults.
func choose(t *testing.T, c Choice, faults ...error) (backend string) {
	err := Choose(t.Context(), c, func(driver dataplane.Driver) (err error) {
		if driver.Name() == IPTables && len(faults) > 0 {
			err, faults = faults[0], faults[1:]
			return err
		}
		backend = driver.Backend()
		return nil
	})
	if (err == nil) != (backend != "") {
		t.Errorf("opened %q, and got the error %v", backend, err)
	}
	return backend
}

func TestOnlyALackChangesThePlane(t *testing.T) {
	lack := fmt.Errorf("DNAT is %w", iptrestore.ErrUnsupported)
	always := func(err error) []error { return slices.Repeat([]error{err}, 100) }
	for name, c := range map[string]struct {
		choice Choice
		faults []error
		want   string
	}{
		"the default":           {Choice{}, nil, "nft"},
		"the ipvs mode":         {Choice{Mode: "ipvs"}, nil, "nft"},
		"the nftables mode":     {Choice{Mode: NFTables}, nil, NFTables},
		"a plane over the mode": {Choice{Mode: NFTables, Dataplane: IPTables}, nil, "nft"},
		"a lack":                {Choice{Mode: "ipvs"}, always(lack), NFTables},
		"a lack, with the mode": {Choice{Mode: IPTables}, always(lack), ""},
		"a lack, with backend":  {Choice{Backend: iptrestore.Legacy}, always(lack), ""},
		"a time-out":            {Choice{}, always(&iptrestore.Error{Cause: iptrestore.CauseTimeout}), ""},
		"no permission":         {Choice{}, always(unix.EPERM), ""},
		"no memory, once":       {Choice{}, []error{unix.ENOMEM}, "nft"},
	} {
		if got := choose(t, c.choice, c.faults...); got != c.want {
			t.Errorf("%s: got %q, want %q", name, got, c.want)
		}
	}
	if got := choose(t, Choice{}, always(errors.New("unheard of"))...); got != "" {
		t.Errorf("an unknown error that lasts: got %q", got)
	}
}

// spoil puts some shell code in front of programs.
func spoil(t *testing.T, code string, programs ...string) {
	dir := t.TempDir()
	for _, program := range programs {
		path, err := exec.LookPath(program)
		if err == nil {
			script := fmt.Sprintf("#!/bin/sh\n%s\nexec %s \"$@\"\n", code, path)
			err = os.WriteFile(filepath.Join(dir, program), []byte(script), 0o700)
		}
		if err != nil {
			t.Fatal(err)
		}
	}
	t.Setenv("PATH", dir+":"+os.Getenv("PATH"))
}

func TestOnlyALackChangesTheBackend(t *testing.T) {
	const (
		killed     = "kill -9 $$"
		killedOnce = `mkdir "$0.once" 2>/dev/null && kill -9 $$`
		noNetlink  = "echo 'iptables: Failed to initialize nft: Protocol not supported' >&2; exit 1"
	)
	nft := []string{"iptables-nft", "ip6tables-nft"}
	for name, c := range map[string]struct {
		code, hint string
		programs   []string
		want       string
	}{
		"nft is killed once":          {killedOnce, "", nft, "nft"},
		"nft is always killed":        {killed, "", nft, ""},
		"the kernel lacks nft":        {noNetlink, "", nft, "legacy"},
		"the hint is hidden once":     {killedOnce, "iptables-legacy", []string{"iptables-legacy-save"}, "legacy"},
		"the hint is always hidden":   {killed, "iptables-legacy", []string{"iptables-legacy"}, ""},
		"the other family has a hint": {killed, "ip6tables-nft", nft[:1], "nft"},
	} {
		t.Run(name, func(t *testing.T) {
			if path, _ := exec.LookPath(c.hint); c.hint != "" { // Running it tells if there is none.
				hint := func(verb string) {
					out, err := exec.Command(path, "-t", "mangle", verb, "KUBE-IPTABLES-HINT").CombinedOutput()
					if err != nil {
						t.Fatalf("%s: %v: %s", c.hint, err, out)
					}
				}
				hint("-N")
				defer hint("-X")
			}
			spoil(t, c.code, c.programs...)
			if got := choose(t, Choice{}); got != c.want {
				t.Errorf("got %q, want %q", got, c.want)
			}
		})
	}
}
