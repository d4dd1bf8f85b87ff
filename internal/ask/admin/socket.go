package admin

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sluice/sluice/internal/host/sockets"
)

// maxSocketPath is what sockaddr_un has room for.
const maxSocketPath = 107

// checkPeriod is how often a daemon looks whether the path is free, or still its own.
const checkPeriod = time.Second

// Listen binds the socket, in place of one that a dead daemon left. It fails
// if a live daemon has it, or if something else is at that path.
func Listen(path string) (*Server, error) {
	listener, err := listen(path)
	if err != nil {
		return nil, fmt.Errorf("admin socket %s: %w", path, err)
	}
	return &Server{listener: listener}, nil
}

func listen(path string) (*ownerListener, error) {
	if len(path) > maxSocketPath {
		return nil, fmt.Errorf("the path is longer than %d bytes", maxSocketPath)
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return nil, err
	}
	if err := removeStale(path); err != nil {
		return nil, err
	}
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: path, Net: "unix"})
	if err != nil {
		return nil, err
	}
	file, err := os.Lstat(path)
	if err == nil {
		// Whoever connects before this still meets the check of credentials.
		err = os.Chmod(path, 0o600)
	}
	if err != nil {
		listener.Close()
		return nil, err
	}
	return &ownerListener{listener, uint32(os.Geteuid()), file}, nil
}

func removeStale(path string) error {
	info, err := os.Lstat(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	if info.Mode().Type() != fs.ModeSocket {
		return errors.New("the path exists and is no socket")
	}
	conn, err := net.DialTimeout("unix", path, timeout)
	if err == nil {
		conn.Close()
		return errors.New("another process is listening on it")
	} else if !errors.Is(err, unix.ECONNREFUSED) {
		return err
	}
	return os.Remove(path)
}

// ownerListener drops connections of other users, even if the socket's mode
// has been loosened.
type ownerListener struct {
	*net.UnixListener
	owner uint32
	file  fs.FileInfo
}

func (l *ownerListener) hasPath() bool {
	file, err := os.Lstat(l.Addr().String())
	return err == nil && os.SameFile(file, l.file)
}

// watchPath waits until ctx ends, or fails once the path is no longer this socket.
func (l *ownerListener) watchPath(ctx context.Context) error {
	for ticks := time.Tick(checkPeriod); l.hasPath(); {
		select {
		case <-ctx.Done():
			return nil
		case <-ticks:
		}
	}
	return errors.New("the socket was removed or replaced")
}

// Close leaves the path alone if another daemon has taken it.
func (l *ownerListener) Close() error {
	if !l.hasPath() {
		l.SetUnlinkOnClose(false)
	}
	return l.UnixListener.Close()
}

func (l *ownerListener) Accept() (net.Conn, error) {
	for {
		conn, err := l.AcceptUnix()
		if err != nil {
			return nil, err
		}
		if peer, err := sockets.Peer(conn); err == nil && peer.Uid == l.owner {
			return conn, nil
		}
		conn.Close()
	}
}
