package admin

import (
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
func Listen(path string) (*Socket, error) {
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
	return &Socket{listener, uint32(os.Geteuid()), file}, nil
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

// Socket is a bound one. It drops connections of other users, even if its mode has been loosened.
type Socket struct {
	*net.UnixListener
	owner uint32
	file  fs.FileInfo
}

func (s *Socket) hasPath() bool {
	file, err := os.Lstat(s.Addr().String())
	return err == nil && os.SameFile(file, s.file)
}

// Close leaves the path alone if another daemon has taken it.
func (s *Socket) Close() error {
	if !s.hasPath() {
		s.SetUnlinkOnClose(false)
	}
	return s.UnixListener.Close()
}

// Accept returns the next connection of the owner.
func (s *Socket) Accept() (net.Conn, error) {
	for {
		conn, err := s.AcceptUnix()
		if err != nil {
			return nil, err
		}
		if peer, err := sockets.Peer(conn); err == nil && peer.Uid == s.owner {
			return conn, nil
		}
		conn.Close()
	}
}
