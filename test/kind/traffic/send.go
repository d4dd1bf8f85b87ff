package main

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"net"
	"os"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// sender sends requests to targets. A tcp or udp target gets a new socket for
// each request; a stream target gets one TCP connection for all.
type sender struct {
	count      int
	interval   time.Duration
	timeout    time.Duration
	sourcePort int
	overlap    bool
	ports      *freshPorts
	out        *output
}

func send(args []string) error {
	s := sender{ports: &freshPorts{}, out: &output{}}
	defer s.out.flush()
	flags := flag.NewFlagSet("send", flag.ExitOnError)
	flags.IntVar(&s.count, "count", 1, "requests per target")
	flags.DurationVar(&s.interval, "interval", 0, "pause between requests")
	flags.DurationVar(&s.timeout, "timeout", 5*time.Second, "time after which a request is lost")
	flags.IntVar(&s.sourcePort, "source-port", 0, "source port of UDP requests")
	flags.BoolVar(&s.overlap, "overlap", false, "do not wait for a request before the next")
	untilEOF := flags.Bool("until-eof", false, "stop early when standard input ends")
	if err := flags.Parse(args); err != nil {
		return err
	}

	ctx, cancel := context.WithTimeout(context.Background(), 10*time.Minute)
	defer cancel()
	if *untilEOF {
		go func() {
			_, _ = io.Copy(io.Discard, os.Stdin)
			cancel()
		}()
	}
	var targets sync.WaitGroup
	for _, target := range flags.Args() {
		targets.Go(func() { s.run(ctx, target) })
	}
	targets.Wait()
	return nil
}

func (s sender) run(ctx context.Context, target string) {
	scheme, address, _ := strings.Cut(target, "://")
	request := func() (string, error) {
		conn, err := s.dial(scheme, address)
		if err != nil {
			return "", err
		}
		defer conn.Close()
		return s.exchange(conn)
	}
	switch scheme {
	case "dns":
		request = func() (string, error) { return s.lookUp(address) }
	case "http":
		request = func() (string, error) { return s.get(target) }
	case "stream":
		conn, err := s.dial("tcp", address)
		if err != nil {
			s.out.lost(target, err)
			return
		}
		defer conn.Close()
		request = func() (string, error) { return s.exchange(conn) }
	}

	var requests sync.WaitGroup
	defer requests.Wait()
	for sent := 0; sent < s.count && ctx.Err() == nil; sent++ {
		requests.Go(func() {
			if answer, err := request(); err != nil {
				s.out.lost(target, err)
			} else {
				s.out.answered(target, answer)
			}
		})
		if !s.overlap {
			requests.Wait()
		}
		time.Sleep(s.interval)
	}
}

func (s sender) dial(network, address string) (net.Conn, error) {
	dialer := net.Dialer{Timeout: s.timeout}
	if network == "udp" {
		dialer.LocalAddr = &net.UDPAddr{Port: cmp.Or(s.sourcePort, s.ports.next())}
	}
	conn, err := dialer.Dial(network, address)
	if tcp, ok := conn.(*net.TCPConn); ok {
		if err := checkFirstAttempt(tcp); err != nil {
			return nil, errors.Join(err, conn.Close())
		}
	}
	return conn, err
}

// checkFirstAttempt catches the retry that the kernel makes by itself.
func checkFirstAttempt(conn *net.TCPConn) error {
	raw, err := conn.SyscallConn()
	if err != nil {
		return err
	}
	var info *unix.TCPInfo
	if controlErr := raw.Control(func(fd uintptr) {
		info, err = unix.GetsockoptTCPInfo(int(fd), unix.IPPROTO_TCP, unix.TCP_INFO)
	}); controlErr != nil {
		return controlErr
	}
	if err == nil && info.Total_retrans > 0 {
		return fmt.Errorf("the SYN from %s was retransmitted", conn.LocalAddr())
	}
	return err
}

func (s sender) exchange(conn net.Conn) (string, error) {
	if err := conn.SetDeadline(time.Now().Add(s.timeout)); err != nil {
		return "", err
	}
	if _, err := io.WriteString(conn, "?\n"); err != nil {
		return "", err
	}
	answer, err := bufio.NewReader(conn).ReadString('\n')
	return strings.TrimSpace(answer), err
}
