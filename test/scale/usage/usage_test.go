package usage

import (
	"bufio"
	"fmt"
	"io"
	"os"
	"os/exec"
	"runtime"
	"testing"
	"time"
)

const (
	roleEnv    = "USAGE_TEST_ROLE"
	childCPU   = 200 * time.Millisecond
	childBytes = 64 << 20
)

// TestMain also plays a shell's child, which uses a known amount and then waits for a line.
func TestMain(m *testing.M) {
	if os.Getenv(roleEnv) == "" {
		os.Exit(m.Run())
	}
	memory := make([]byte, childBytes)
	for i := 0; i < len(memory); i += 1024 {
		memory[i] = 1
	}
	for used := time.Duration(0); used < childCPU; {
		used, _ = OwnCPU(os.Getpid())
	}
	fmt.Println("child waits")
	_, _ = fmt.Scanln()
	runtime.KeepAlive(memory)
}

func TestChildrenCountWhileRunningAndOnceReaped(t *testing.T) {
	shell := exec.Command("sh", "-c", `"$0"; echo reaped; read -r line`, os.Args[0])
	shell.Env = append(os.Environ(), roleEnv+"=child")
	stdin, _ := shell.StdinPipe()
	stdout, _ := shell.StdoutPipe()
	if err := shell.Start(); err != nil {
		t.Fatal(err)
	}
	defer func() {
		stdin.Close()
		_ = shell.Wait()
	}()
	lines := bufio.NewScanner(stdout)
	next := func() Sample {
		t.Helper()
		if !lines.Scan() {
			t.Fatal("the shell ended early")
		}
		s, err := Read(shell.Process.Pid)
		if err != nil {
			t.Fatal(err)
		}
		// The kernel rounds a reaped child's user and system time down to ticks.
		if children := s.CPU - s.OwnCPU; children < childCPU-2*tick {
			t.Errorf("%s: children used %v, want %v", lines.Text(), children, childCPU)
		}
		return s
	}

	if s := next(); s.RSS-s.OwnRSS < childBytes || s.OwnRSS > childBytes/2 {
		t.Errorf("with the child running: %+v", s)
	}
	var peak Peak
	peak.Watch(shell.Process.Pid)()
	if _, err := io.WriteString(stdin, "\n"); err != nil {
		t.Fatal(err)
	}
	if s := next(); s.RSS != s.OwnRSS {
		t.Errorf("with the child gone: %+v", s)
	}
	peak.Watch(shell.Process.Pid)()
	if peak.Bytes() < childBytes {
		t.Errorf("the peak is %d, want the child's %d or more", peak.Bytes(), childBytes)
	}
}
