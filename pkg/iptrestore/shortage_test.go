package iptrestore

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"testing"
	"unsafe"

	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"
)

// With this variable the test program runs its arguments as a command whose commits
// fail. It holds the errno, and the size of a legacy table up to which they pass.
const starveVariable = "SLUICE_TEST_STARVE"

func init() {
	var errno, size uint32
	if _, err := fmt.Sscan(os.Getenv(starveVariable), &errno, &size); err != nil {
		return
	}
	// The offsets are in struct seccomp_data.
	const call, option, length, replaceTable = 0, 16 + 2*8, 16 + 4*8, 64
	raw, _ := bpf.Assemble([]bpf.Instruction{
		bpf.LoadAbsolute{Off: call, Size: 4},
		bpf.JumpIf{Val: unix.SYS_SENDMSG, SkipTrue: 5}, // Only nft's batch is sent that way.
		bpf.JumpIf{Val: unix.SYS_SETSOCKOPT, SkipFalse: 5},
		bpf.LoadAbsolute{Off: option, Size: 4},
		bpf.JumpIf{Val: replaceTable, SkipFalse: 3},
		bpf.LoadAbsolute{Off: length, Size: 4},
		bpf.JumpIf{Cond: bpf.JumpGreaterThan, Val: size, SkipFalse: 1},
		bpf.RetConstant{Val: unix.SECCOMP_RET_ERRNO | errno},
		bpf.RetConstant{Val: unix.SECCOMP_RET_ALLOW},
	})
	program := unix.SockFprog{Len: uint16(len(raw)), Filter: (*unix.SockFilter)(unsafe.Pointer(&raw[0]))}
	runtime.LockOSThread()
	err := unix.Prctl(unix.PR_SET_SECCOMP, unix.SECCOMP_MODE_FILTER, uintptr(unsafe.Pointer(&program)), 0, 0)
	if err == nil {
		err = unix.Exec(os.Args[1], os.Args[1:], os.Environ())
	}
	fmt.Fprintln(os.Stderr, "cannot starve the command:", err)
	os.Exit(0) // A write that passes fails the test.
}

// starving returns a fault under which the real iptables-restore gets an errno from the kernel.
func (b *fixture) starving(errno unix.Errno, aboveSize int) string {
	self, err := os.Executable()
	b.must(err)
	return fmt.Sprintf(`printf '%%s\n' "$input" | %s='%d %d' %s $real "$@"; exit`, starveVariable, errno, aboveSize,
		self)
}

func (b *fixture) expectCause(err error, want Cause) {
	b.Helper()
	if got := CauseOf(err); got != want {
		b.Errorf("got the cause %q (%v), want %q", got, err, want)
	}
}

func TestAShortageIsNoRejection(t *testing.T) {
	onBothBackends(t, func(b *fixture) {
		b.apply()
		for _, errno := range []unix.Errno{unix.ENOMEM, unix.ENOBUFS} {
			b.fault(b.starving(errno, 0))
			b.set(top, dnat(1))
			err := b.w.Apply(b.Context())
			b.expectCause(err, CauseSystem)
			b.expectCause(b.w.Try(b.Context(), map[Chain][]string{top: dnats(1)}), CauseSystem)
		}
		b.fault("")
		b.apply()
		wrong := []string{"-m nfacct --nfacct-name missing"}
		b.expectCause(b.w.Try(b.Context(), map[Chain][]string{top: wrong}), CauseRejected)
		b.set(top, wrong...)
		err := b.w.Apply(b.Context())
		b.expectCause(err, CauseRejected)
	})
}

// Legacy does not say why a commit has failed.
func TestAShortageThatHitsOnlyOneTrialIsNoRejection(t *testing.T) {
	b := newFixture(t, Legacy)
	b.apply()
	b.fault(b.starving(unix.ENOMEM, 20_000))
	b.must(b.w.Try(b.Context(), map[Chain][]string{top: dnats(1)}))
	b.expectCause(b.w.Try(b.Context(), map[Chain][]string{top: dnats(200)}), CauseSystem)

	b.fault("if mkdir $dir/once 2>/dev/null; then " + b.starving(unix.ENOMEM, 0) + "; fi")
	b.must(b.w.Try(b.Context(), map[Chain][]string{top: dnats(1)}))
}

func TestOnlyARefusalSaysThatAFeatureIsLacking(t *testing.T) {
	onBothBackends(t, func(b *fixture) {
		for fault, lacking := range map[string]bool{
			`echo "Couldn't load match x:No such file or directory" >&2; exit 2`:    true,
			`echo "Couldn't load match x:Cannot allocate memory" >&2; exit 2`:       false,
			`echo "x.so: failed to map segment from shared object" >&2; exit 2`:     false,
			`echo "iptables-restore: unable to initialize table 'nat'" >&2; exit 2`: false,
			"kill -9 $$": false,
			"exit 1":     false,
		} {
			b.fault(fault)
			if err := b.w.kernel.Supports(b.Context(), "nat"); err == nil || errors.Is(err, ErrUnsupported) != lacking {
				b.Errorf("after %s: got %v, want ErrUnsupported: %t", fault, err, lacking)
			}
		}
		b.fault("")
		if err := b.w.kernel.Supports(b.Context(), "nosuchtable"); !errors.Is(err, ErrUnsupported) {
			b.Errorf("for a table that the kernel lacks: got %v", err)
		}
	})
}
