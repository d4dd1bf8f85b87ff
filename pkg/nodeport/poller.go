package nodeport

import (
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

// poller is an epoll set that itself waits in the runtime's poller, so that it
// takes no thread, and closing it ends the wait.
type poller struct {
	fd   int
	file *os.File
	conn syscall.RawConn
}

func newPoller() (*poller, error) {
	fd, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return nil, os.NewSyscallError("epoll_create1", err)
	}
	if err := unix.SetNonblock(fd, true); err != nil {
		_ = unix.Close(fd)
		return nil, os.NewSyscallError("fcntl", err)
	}
	p := &poller{fd: fd, file: os.NewFile(uintptr(fd), "epoll")}
	p.conn, err = p.file.SyscallConn()
	if err != nil {
		p.close()
		return nil, err
	}
	return p, nil
}

func (p *poller) add(fd int) error {
	event := unix.EpollEvent{Events: unix.EPOLLIN, Fd: int32(fd)}
	return os.NewSyscallError("epoll_ctl", unix.EpollCtl(p.fd, unix.EPOLL_CTL_ADD, fd, &event))
}

// remove must precede closing fd: a forked child's copy would keep it in the set.
func (p *poller) remove(fd int) {
	_ = unix.EpollCtl(p.fd, unix.EPOLL_CTL_DEL, fd, nil) // It fails only if fd was never added.
}

// run passes readable descriptors to ready until the poller is closed.
func (p *poller) run(ready func(fd int)) {
	events := make([]unix.EpollEvent, 64)
	var n int
	poll := func(fd uintptr) bool {
		n, _ = unix.EpollWait(int(fd), events, 0) // Without a timeout it cannot be interrupted.
		return n > 0
	}
	for p.conn.Read(poll) == nil {
		for _, event := range events[:n] {
			ready(int(event.Fd))
		}
	}
}

func (p *poller) close() { _ = p.file.Close() }
