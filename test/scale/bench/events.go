package bench

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"time"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"github.com/sluice/sluice/test/scale/results"
	"github.com/sluice/sluice/test/scale/usage"
)

// reloadedElements is the size of a neighbour's set, before Options.StallSize.
const reloadedElements = 200_000

// measureEvents measures what nftables events cost in kernel memory. While any
// program on the machine listens, a commit holds a message for each element.
func (s *session) measureEvents(ctx context.Context) error {
	if err := s.startAlone(ctx, nil); err != nil {
		return err
	}
	if err := s.measureReload(); err != nil || !s.isSluice() { // kube-proxy's start would take gigabytes.
		return err
	}
	if err := s.freshNode(ctx); err != nil {
		return err
	}
	var listener *netlink.Conn
	err := s.node.Do(func() (err error) {
		listener, err = netlink.Dial(unix.NETLINK_NETFILTER, &netlink.Config{Groups: 1 << (unix.NFNLGRP_NFTABLES - 1)})
		return err
	})
	if err != nil {
		return err
	}
	defer listener.Close()
	return s.addKernelPeak(results.ListenedStartMemory, func() error {
		launched, err := s.launch(s.proxy)
		if err == nil {
			_, err = s.sweep(ctx, stopwatch{start: launched})
		}
		return err
	})
}

// measureReload replaces all of a set's elements in one transaction, as a blocklist's update does.
func (s *session) measureReload() error {
	var script strings.Builder
	script.WriteString("add table ip neighbour\nadd set ip neighbour blocked { type ipv4_addr; }\n")
	script.WriteString("flush set ip neighbour blocked\nadd element ip neighbour blocked { ")
	for addr, i := netip.MustParseAddr("100.64.0.0"), 0; i < s.scaled(reloadedElements); addr, i = addr.Next(), i+1 {
		fmt.Fprint(&script, addr, ",")
	}
	load := func() error {
		cmd := s.node.Command("nft", "-f", "-")
		cmd.Stdin = strings.NewReader(script.String() + " }\n")
		_, err := s.node.Output(cmd)
		return err
	}
	if err := load(); err != nil {
		return err
	}
	return s.addKernelPeak(results.ReloadMemory, load)
}

// addKernelPeak adds a sample of how far the kernel's memory rises during some work.
func (s *session) addKernelPeak(metric results.Metric, work func() error) error {
	before, err := usage.KernelMemory()
	if err != nil {
		return err
	}
	peak := before
	stop := background(func(ctx context.Context) error {
		for ; ctx.Err() == nil; time.Sleep(time.Millisecond) {
			now, err := usage.KernelMemory()
			if err != nil {
				return err
			}
			peak = max(peak, now)
		}
		return nil
	})
	if err := errors.Join(work(), stop()); err != nil {
		return err
	}
	s.add(metric, float64(peak-before))
	return nil
}
