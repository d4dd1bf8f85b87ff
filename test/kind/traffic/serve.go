package main

import (
	"bufio"
	"fmt"
	"net"
	"os"
	"os/signal"
	"syscall"
	"time"
)

const (
	listenAddress = "0.0.0.0:8080"
	// drainTime is how long the server goes on after SIGTERM. Any pod must,
	// since the signal races with the withdrawal of its endpoint.
	drainTime = 10 * time.Second
)

func serve() error {
	name, err := os.Hostname()
	if err != nil {
		return err
	}
	answer := func(client net.Addr) []byte {
		host, _, _ := net.SplitHostPort(client.String())
		return fmt.Appendln(nil, name, host)
	}
	// UDP comes first because the readiness probe tests only TCP.
	udp, err := net.ListenPacket("udp4", listenAddress)
	if err != nil {
		return err
	}
	tcp, err := net.Listen("tcp4", listenAddress)
	if err != nil {
		return err
	}

	failed := make(chan error, 4)
	go func() { failed <- serveTCP(tcp, answer) }()
	go func() { failed <- serveUDP(udp, answer) }()
	go func() { failed <- serveDNS(name) }()
	go func() { failed <- serveHTTP(name) }()
	stop := make(chan os.Signal, 1)
	signal.Notify(stop, syscall.SIGTERM)
	select {
	case err := <-failed:
		return err
	case <-stop:
		time.Sleep(drainTime)
		return nil
	}
}

func serveTCP(listener net.Listener, answer func(net.Addr) []byte) error {
	for {
		conn, err := listener.Accept()
		if err != nil {
			return err
		}
		go func() {
			defer conn.Close()
			for requests := bufio.NewScanner(conn); requests.Scan(); {
				if _, err := conn.Write(answer(conn.RemoteAddr())); err != nil {
					return
				}
			}
		}()
	}
}

func serveUDP(conn net.PacketConn, answer func(net.Addr) []byte) error {
	request := make([]byte, 64)
	for {
		_, client, err := conn.ReadFrom(request)
		if err != nil {
			return err
		}
		// A reply that cannot be sent shows at the client as a loss.
		_, _ = conn.WriteTo(answer(client), client)
	}
}
