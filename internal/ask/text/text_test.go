package text

import (
	"flag"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"golang.org/x/sys/unix"
	"sigs.k8s.io/yaml"

	"github.com/sluice/sluice/pkg/report"
)

var update = flag.Bool("update", false, "rewrite the golden files")

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// golden prints each report testdata/PREFIX-*.yaml, in short and in full, and
// compares that with the .txt file beside it.
func golden[T any](t *testing.T, prefix string, print func(*Printer, T, bool)) {
	inputs, _ := filepath.Glob("testdata/" + prefix + "-*.yaml")
	if len(inputs) == 0 {
		t.Fatal("no test data")
	}
	for _, input := range inputs {
		data, err := os.ReadFile(input)
		check(t, err)
		var value T
		check(t, yaml.UnmarshalStrict(data, &value))
		var short, full strings.Builder
		print(NewPrinter(&short), value, false)
		print(NewPrinter(&full), value, true)
		got := short.String()
		if full.String() != got {
			got += "\n==== with --all ====\n\n" + full.String()
		}
		name := strings.TrimSuffix(input, ".yaml") + ".txt"
		if *update {
			check(t, os.WriteFile(name, []byte(got), 0o644))
		}
		want, err := os.ReadFile(name)
		check(t, err)
		if diff := cmp.Diff(string(want), got); diff != "" {
			t.Errorf("%s (-want +got):\n%s", name, diff)
		}
	}
}

func TestStatus(t *testing.T) { golden[report.Status](t, "status", (*Printer).Status) }

func TestExplanation(t *testing.T) { golden[report.Explanation](t, "explain", (*Printer).Explanation) }

func TestEscape(t *testing.T) {
	for in, want := range map[string]string{
		`plain "café" \d`:       `plain "café" \d`,
		"\x1b[2J\r\nnext\t\x7f": `\x1b[2J\r\nnext\t\x7f`,
		"\u009b\u202e\xff":      `\u009b\u202e\xff`,
	} {
		if got := Escape(in); got != want {
			t.Errorf("Escape(%q) = %s, want %s", in, got, want)
		}
	}
}

func openTerminal(t *testing.T) *os.File {
	master, err := os.OpenFile("/dev/ptmx", os.O_RDWR|unix.O_NOCTTY, 0)
	check(t, err)
	t.Cleanup(func() { master.Close() })
	return master
}

func TestColour(t *testing.T) {
	terminal := openTerminal(t)
	file, err := os.Create(filepath.Join(t.TempDir(), "out"))
	check(t, err)
	defer file.Close()
	for _, c := range []struct {
		to            *os.File
		noColor, term string
		want          string
	}{
		{terminal, "", "xterm", "\x1b[31mno\\a\x1b[0m!\n"},
		{terminal, "1", "xterm", "no\\a!\n"},
		{terminal, "", "dumb", "no\\a!\n"},
		{file, "", "xterm", "no\\a!\n"},
	} {
		t.Setenv("NO_COLOR", c.noColor)
		t.Setenv("TERM", c.term)
		var got strings.Builder
		p := NewPrinter(c.to)
		p.w = &got
		p.Line(Bad("no\a"), Plain("!"))
		if got.String() != c.want {
			t.Errorf("%s, NO_COLOR=%s, TERM=%s: got %q, want %q", c.to.Name(), c.noColor, c.term, got.String(), c.want)
		}
	}
}
