package lab

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"strings"
	"syscall"
	"time"
)

// Bind does what another program would, SO_REUSEADDR included: it listens on a
// port of all addresses, in a network such as "tcp4" or "udp".
func (ns *Namespace) Bind(network string, port int32) (socket io.Closer, err error) {
	err = ns.Do(func() error {
		if strings.HasPrefix(network, "tcp") {
			socket, err = net.Listen(network, fmt.Sprint(":", port))
		} else {
			socket, err = net.ListenPacket(network, fmt.Sprint(":", port))
		}
		return err
	})
	return socket, err
}

// TryBind binds a port and frees it again. It keeps other goroutines from forking
// meanwhile: a child has all our sockets until it runs its program.
func (ns *Namespace) TryBind(network string, port int32) error {
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	socket, err := ns.Bind(network, port)
	if err != nil {
		return err
	}
	return socket.Close()
}

// awaitFree waits for children that were forked while a closed socket was open.
// It gives up on a port that some program has taken since.
func (ns *Namespace) awaitFree(network string, port int32) {
	_ = Eventually(context.Background(), 5*time.Second, func() error {
		if err := ns.TryBind(network, port); errors.Is(err, syscall.EADDRINUSE) {
			return err
		}
		return nil
	})
}
