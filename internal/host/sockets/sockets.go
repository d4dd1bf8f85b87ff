// Package sockets lists the TCP and UDP sockets of a network namespace, and names the peer of a Unix one.
package sockets

import (
	"errors"
	"fmt"
	"io/fs"

	"github.com/prometheus/procfs"
)

// Read returns the sockets of both families. After an error it returns those
// that it could read.
func Read(proc procfs.FS) (tcp, udp procfs.NetIPSocket, err error) {
	tcp4, errTCP4 := proc.NetTCP()  //nolint:staticcheck // Its successor, sock_diag, is a module that nodes may lack.
	tcp6, errTCP6 := proc.NetTCP6() //nolint:staticcheck // As above.
	udp4, errUDP4 := proc.NetUDP()
	udp6, errUDP6 := proc.NetUDP6()
	// A kernel without IPv6 has no files for it.
	err = errors.Join(errTCP4, errUDP4, unlessAbsent(errTCP6), unlessAbsent(errUDP6))
	if err != nil {
		err = fmt.Errorf("list sockets: %w", err)
	}
	return procfs.NetIPSocket(append(tcp4, tcp6...)), procfs.NetIPSocket(append(udp4, udp6...)), err
}

func unlessAbsent(err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}
