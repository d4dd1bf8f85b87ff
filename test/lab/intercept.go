package lab

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"unsafe"

	"github.com/prometheus/procfs"
	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"
)

// The nftables plane runs no program that a test could wrap. So its faults come
// from a seccomp filter, which holds each sendmsg until the test has looked at it.

// Transaction is a batch that a proxy is about to send to nf_tables.
type Transaction struct {
	Family Family
	// Commits is false for a trial, which the kernel checks and undoes.
	Commits bool
	// Messages leaves out the two that frame the batch.
	Messages [][]byte

	addresses []int64 // of the Messages, in the sender's memory
	raw       []byte
	memory    *os.File
	call      seccompCall
	errno     unix.Errno
}

// Spoil gives a message a type that does not exist, so that the kernel itself
// rejects the transaction.
func (t *Transaction) Spoil(message int) error {
	const typeOffset, noSuchType = 4, unix.NFNL_SUBSYS_NFTABLES<<8 | 0xff
	_, err := t.memory.WriteAt(binary.NativeEndian.AppendUint16(nil, noSuchType), t.addresses[message]+typeOffset)
	return err
}

// Fail makes the system call fail, without the kernel's seeing the transaction.
func (t *Transaction) Fail(errno unix.Errno) { t.errno = errno }

// Send has the kernel run the transaction now. With Fail that is a write which
// commits and is reported as failed.
func (t *Transaction) Send() error {
	thread, err := procfs.NewProc(int(t.call.pid))
	if err != nil {
		return err
	}
	status, err := thread.NewStatus()
	if err != nil {
		return err
	}
	process, err := unix.PidfdOpen(status.TGID, 0)
	if err != nil {
		return err
	}
	defer unix.Close(process)
	socket, err := unix.PidfdGetfd(process, int(t.call.args[0]), 0)
	if err != nil {
		return err
	}
	defer unix.Close(socket)
	return unix.Sendto(socket, t.raw, 0, &unix.SockaddrNetlink{Family: unix.AF_NETLINK})
}

// seccompCall and seccompAnswer are the kernel's seccomp_notif and seccomp_notif_resp.
type seccompCall struct {
	id         uint64
	pid, flags uint32
	_          [16]byte
	args       [6]uint64
}

type seccompAnswer struct {
	id    uint64
	value int64
	errno int32
	flags uint32
}

// startIntercepted is Start for a process whose transactions on its own tables go
// through intercept.
func (ns *Namespace) startIntercepted(cmd *exec.Cmd, dir string, intercept func(*Transaction)) (*Process, error) {
	var process *Process
	started := make(chan error)
	go func() {
		// The filter stays on this thread for good, so no other goroutine may have it.
		// Nor may it end: the children that it started earlier would get their Pdeathsig.
		runtime.LockOSThread()
		listener, err := holdSendmsg()
		if err == nil {
			process, err = ns.Start(cmd, dir)
		}
		started <- err
		for err == nil && !process.Exited() {
			answerNextCall(listener, intercept)
		}
		if listener > 0 {
			_ = unix.Close(listener) // Nothing is buffered.
		}
		select {}
	}()
	err := <-started
	return process, err
}

// holdSendmsg filters this thread and its future children.
func holdSendmsg() (listener int, err error) {
	program, err := bpf.Assemble([]bpf.Instruction{
		bpf.LoadAbsolute{Size: 4}, // the number of the system call
		bpf.JumpIf{Cond: bpf.JumpEqual, Val: unix.SYS_SENDMSG, SkipFalse: 1},
		bpf.RetConstant{Val: unix.SECCOMP_RET_USER_NOTIF},
		bpf.RetConstant{Val: unix.SECCOMP_RET_ALLOW},
	})
	if err != nil {
		return 0, err
	}
	filter := unix.SockFprog{Len: uint16(len(program)), Filter: (*unix.SockFilter)(unsafe.Pointer(&program[0]))}
	fd, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER,
		unix.SECCOMP_FILTER_FLAG_NEW_LISTENER, uintptr(unsafe.Pointer(&filter)))
	if errno != 0 {
		return 0, fmt.Errorf("install a seccomp filter: %w", errno)
	}
	return int(fd), nil
}

// answerNextCall waits briefly for a call. Errors here mean that a signal has
// interrupted the caller, which then calls again, or that it has ended.
func answerNextCall(listener int, intercept func(*Transaction)) {
	const waitMilliseconds = 100
	if n, _ := unix.Poll([]unix.PollFd{{Fd: int32(listener), Events: unix.POLLIN}}, waitMilliseconds); n <= 0 {
		return
	}
	ioctl := func(request uintptr, argument unsafe.Pointer) bool {
		_, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(listener), request, uintptr(argument))
		return errno == 0
	}
	var t Transaction
	if !ioctl(unix.SECCOMP_IOCTL_NOTIF_RECV, unsafe.Pointer(&t.call)) {
		return
	}
	var err error
	t.memory, err = os.OpenFile(fmt.Sprintf("/proc/%d/mem", t.call.pid), os.O_RDWR, 0)
	if err == nil {
		defer t.memory.Close()
		if t.read() == nil {
			intercept(&t)
		}
	}
	answer := seccompAnswer{id: t.call.id, errno: -int32(t.errno)}
	if t.errno == 0 {
		answer.flags = unix.SECCOMP_USER_NOTIF_FLAG_CONTINUE
	}
	ioctl(unix.SECCOMP_IOCTL_NOTIF_SEND, unsafe.Pointer(&answer))
}

var errNoTransaction = errors.New("no transaction on a proxy's table")

// read copies the call's buffers, each of which holds whole messages.
func (t *Transaction) read() error {
	peek := func(address, size uint64) ([]byte, error) {
		data := make([]byte, size)
		_, err := t.memory.ReadAt(data, int64(address))
		return data, err
	}
	word := func(data []byte, offset uintptr) uint64 { return binary.NativeEndian.Uint64(data[offset:]) }
	header, err := peek(t.call.args[1], unix.SizeofMsghdr)
	if err != nil {
		return err
	}
	var layout unix.Msghdr
	count := word(header, unsafe.Offsetof(layout.Iovlen))
	vectors, err := peek(word(header, unsafe.Offsetof(layout.Iov)), count*unix.SizeofIovec)
	if err != nil {
		return err
	}
	for vector := range slices.Chunk(vectors, unix.SizeofIovec) {
		data, err := peek(word(vector, 0), word(vector, 8))
		if err != nil {
			return err
		}
		if err := t.split(data, int64(word(vector, 0))); err != nil {
			return err
		}
	}
	ours := bytes.Contains(t.raw, []byte("kube-proxy\x00")) || bytes.Contains(t.raw, []byte("sluice-trial\x00"))
	if len(t.Messages) == 0 || !ours {
		return errNoTransaction
	}
	t.Family = IPv4
	if t.Messages[0][unix.NLMSG_HDRLEN] == unix.NFPROTO_IPV6 {
		t.Family = IPv6
	}
	return nil
}

func (t *Transaction) split(data []byte, address int64) error {
	for len(data) >= unix.NLMSG_HDRLEN {
		length := min(len(data), int(binary.NativeEndian.Uint32(data)+3)&^3)
		switch kind := binary.NativeEndian.Uint16(data[4:]); {
		case length <= unix.NLMSG_HDRLEN, len(t.raw) == 0 && kind != unix.NFNL_MSG_BATCH_BEGIN:
			return errNoTransaction
		case kind == unix.NFNL_MSG_BATCH_END:
			t.Commits = true
		case kind != unix.NFNL_MSG_BATCH_BEGIN:
			t.Messages, t.addresses = append(t.Messages, data[:length]), append(t.addresses, address)
		}
		t.raw, data, address = append(t.raw, data[:length]...), data[length:], address+int64(length)
	}
	return nil
}
