package otherproxy

import (
	"errors"
	"io"
	"net"
	"slices"
	"time"

	"github.com/sluice/sluice/internal/host/sockets"
	"github.com/sluice/sluice/internal/plan"
	"github.com/sluice/sluice/pkg/report"
)

// lockAddress is an abstract Unix socket. Like the rules it belongs to the
// network namespace, so pods see it without sharing a file, and the kernel frees
// it however its holder ends. Of two Sluices exactly one can bind it.
var lockAddress = &net.UnixAddr{Net: "unix", Name: "@sluice-proxy"}

type lock struct {
	mode     string
	listener *net.UnixListener
}

// take returns the Sluice that has the lock, if that is not this one.
func (c *lock) take() *report.OtherProxy {
	if c.listener != nil {
		return nil
	}
	holder, err := askHolder()
	if err == nil {
		return holder
	}
	c.listener, err = net.ListenUnix(lockAddress.Net, lockAddress)
	if err != nil {
		holder, _ = askHolder() // Another may have been quicker. If none answers, nothing speaks for waiting.
		return holder
	}
	go announce(c.listener, c.mode)
	return nil
}

func (c *lock) release() {
	if c.listener != nil {
		_ = c.listener.Close() // Nothing is buffered.
		c.listener = nil
	}
}

func announce(listener *net.UnixListener, mode string) {
	for {
		conn, err := listener.Accept()
		switch {
		case errors.Is(err, net.ErrClosed):
			return
		case err != nil: // Out of descriptors.
			time.Sleep(answerTimeout)
		default:
			_, _ = io.WriteString(conn, mode) // It fails only if the asker has left.
			conn.Close()
		}
	}
}

// askHolder returns nil without an error if a stranger has the address.
func askHolder() (*report.OtherProxy, error) {
	conn, err := net.DialUnix(lockAddress.Net, nil, lockAddress)
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	peer, err := sockets.Peer(conn)
	err = errors.Join(err, conn.SetDeadline(time.Now().Add(answerTimeout)))
	if err != nil || !trusted(int(peer.Uid)) {
		return nil, err
	}
	holder := &report.OtherProxy{Name: "another Sluice", Evidence: "it holds the socket " + lockAddress.Name}
	// A holder that is too busy to tell its mode is there all the same.
	if mode, _ := io.ReadAll(io.LimitReader(conn, maxAnswer)); slices.Contains(plan.Modes, string(mode)) {
		holder.Mode = string(mode)
	}
	return holder, nil
}
