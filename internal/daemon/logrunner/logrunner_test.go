package logrunner

import (
	"bufio"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"
)

func TestMain(m *testing.M) {
	if os.Args[0] == Name {
		os.Exit(Main(os.Args[1:]))
	}
	os.Exit(m.Run())
}

func runner(t *testing.T, args ...string) *exec.Cmd {
	self, err := os.Executable()
	if err != nil {
		t.Fatal(err)
	}
	return &exec.Cmd{Path: self, Args: append([]string{Name}, args...), Dir: t.TempDir()}
}

func TestOutputAndStatus(t *testing.T) {
	for _, c := range []struct{ flags, stdout, stderr, file string }{
		{"", "out\nerr\n", "", ""},
		{"--redirect-stderr=false", "out\n", "err\n", ""},
		{"--log-file=log", "", "", "out\nerr\n"},
		{"--log-file=log --also-stdout --flush-interval=1ms", "out\nerr\n", "", "out\nerr\n"},
		{"-log-file log -redirect-stderr=false", "", "err\n", "out\n"},
		{"--log-file=/dev/full --also-stdout", "out\nerr\n", "go-runner: write /dev/full: no space left on device\n",
			""},
	} {
		cmd := runner(t, append(strings.Fields(c.flags), "sh", "-c", "echo out; echo err >&2; exit 3")...)
		path := filepath.Join(cmd.Dir, "log")
		if err := os.WriteFile(path, []byte("old\n"), 0o644); err != nil {
			t.Fatal(err)
		}
		var stdout, stderr strings.Builder
		cmd.Stdout, cmd.Stderr = &stdout, &stderr
		runErr := cmd.Run()
		file, _ := os.ReadFile(path)
		if cmd.ProcessState.ExitCode() != 3 || stdout.String() != c.stdout || stderr.String() != c.stderr ||
			string(file) != "old\n"+c.file {
			t.Errorf("%q: %v, stdout %q, stderr %q, file %q", c.flags, runErr, &stdout, &stderr, file)
		}
	}
}

func TestFailuresNameTheCause(t *testing.T) {
	for args, want := range map[string]string{
		"": "no command", "absent": `"absent": executable file not found`, "--log-file=no/log true": "no/log",
	} {
		cmd := runner(t, strings.Fields(args)...)
		output, _ := cmd.CombinedOutput()
		if cmd.ProcessState.ExitCode() != 1 || !strings.Contains(string(output), want) {
			t.Errorf("%q: %v, %q, want %q", args, cmd.ProcessState, output, want)
		}
	}
}

func TestSignalsReachTheCommand(t *testing.T) {
	cmd := runner(t, "--log-file=log", "--also-stdout", "sh", "-c",
		`trap "exit 7" TERM; echo ready; for i in $(seq 300); do sleep 0.1; done`)
	stdout, err := cmd.StdoutPipe()
	if err := errors.Join(err, cmd.Start()); err != nil {
		t.Fatal(err)
	}
	_, err = bufio.NewReader(stdout).ReadString('\n')
	if err := errors.Join(err, cmd.Process.Signal(syscall.SIGTERM)); err != nil {
		t.Fatal(err)
	}
	if err := cmd.Wait(); cmd.ProcessState.ExitCode() != 7 {
		t.Errorf("%v, want the trap's status 7", err)
	}
}

func TestRotation(t *testing.T) {
	t.Chdir(t.TempDir())
	for _, name := range []string{"p.log", "p-20260101-000000.log", "p-20260102-113000.log", "p-notes.log"} {
		if err := os.WriteFile(name, []byte(name), 0o644); err != nil {
			t.Fatal(err)
		}
	}
	log, err := openLog("p.log", 5, time.Hour)
	if err := errors.Join(err, log.rotate(time.Date(2026, 1, 2, 12, 0, 0, 0, time.UTC))); err != nil {
		t.Fatal(err)
	}
	_, _ = log.Write([]byte("new"))
	log.close()
	names, _ := filepath.Glob("*")
	want := []string{"p-20260102-113000.log", "p-20260102-120000.log", "p-notes.log", "p.log"}
	if !slices.Equal(names, want) {
		t.Errorf("files = %v, want %v", names, want)
	}
	if current, _ := os.ReadFile("p.log"); string(current) != "new" {
		t.Errorf("p.log = %q, want only the new text", current)
	}
}
