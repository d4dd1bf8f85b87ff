package chaos

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/net/ipv6"
	"golang.org/x/sys/unix"

	"github.com/sluice/sluice/test/lab"
)

const (
	// The kernel's ring holds about ten seconds of a node's packets, and the history a minute or more.
	frameSize, ringFrames = 256, 1 << 15
	historySize           = 1 << 17
	// headerSize has room for IPv6 and TCP.
	headerSize = 60
)

// capture remembers the latest packets on a node's links to pods and to other hosts.
// It does not run tcpdump, which refuses to start in a user namespace.
type capture struct {
	fd    int
	ring  []byte
	links map[int32]string

	mu      sync.Mutex
	frame   int // the next to read in the ring
	history []packet
	total   int // of packets ever put in the history
}

// packet is the start of one, from its IP header on.
type packet struct {
	unixNano int64
	link     int32
	sent     bool
	length   uint32
	header   [headerSize]byte
}

func (w *world) capture(n *node) {
	c := &capture{links: map[int32]string{}, history: make([]packet, historySize)}
	for _, name := range []string{"eth0", lab.PodBridge} {
		link, err := n.Netlink.LinkByName(name)
		w.must(err)
		c.links[int32(link.Attrs().Index)] = name
	}
	w.must(n.Do(c.open))
	n.capture = c
	var reader sync.WaitGroup
	reader.Go(func() { c.run(w.t.Context()) })
	w.t.Cleanup(func() {
		reader.Wait()
		w.must(errors.Join(unix.Munmap(c.ring), unix.Close(c.fd)))
	})
}

func (c *capture) open() (err error) {
	all := binary.NativeEndian.Uint16(binary.BigEndian.AppendUint16(nil, unix.ETH_P_ALL))
	c.fd, err = unix.Socket(unix.AF_PACKET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, int(all))
	if err != nil {
		return err
	}
	const blockSize = 64 << 10
	err = errors.Join(
		unix.SetsockoptInt(c.fd, unix.SOL_PACKET, unix.PACKET_VERSION, unix.TPACKET_V2),
		unix.SetsockoptTpacketReq(c.fd, unix.SOL_PACKET, unix.PACKET_RX_RING, &unix.TpacketReq{
			Block_size: blockSize, Block_nr: ringFrames * frameSize / blockSize,
			Frame_size: frameSize, Frame_nr: ringFrames,
		}))
	if err == nil {
		c.ring, err = unix.Mmap(c.fd, 0, ringFrames*frameSize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	}
	return err
}

func (c *capture) run(ctx context.Context) {
	for ctx.Err() == nil {
		time.Sleep(200 * time.Millisecond)
		c.mu.Lock()
		c.drain()
		c.mu.Unlock()
	}
}

// drain moves what the kernel has put in the ring to the history.
func (c *capture) drain() {
	for ; ; c.frame = (c.frame + 1) % ringFrames {
		frame := c.ring[c.frame*frameSize:][:frameSize]
		head := (*unix.Tpacket2Hdr)(unsafe.Pointer(&frame[0]))
		if atomic.LoadUint32(&head.Status)&unix.TP_STATUS_USER == 0 {
			return
		}
		from := (*unix.RawSockaddrLinklayer)(unsafe.Pointer(&frame[unix.SizeofTpacket2Hdr]))
		if c.links[from.Ifindex] != "" {
			p := packet{
				unixNano: time.Unix(int64(head.Sec), int64(head.Nsec)).UnixNano(),
				link:     from.Ifindex, sent: from.Pkttype == unix.PACKET_OUTGOING, length: head.Len,
			}
			copy(p.header[:], frame[head.Net:][:head.Snaplen])
			c.history[c.total%historySize] = p
			c.total++
		}
		atomic.StoreUint32(&head.Status, unix.TP_STATUS_KERNEL)
	}
}

// lines describes the history, oldest first, with a line for each packet.
func (c *capture) lines() []string {
	c.mu.Lock()
	c.drain()
	next := c.total % historySize
	packets := slices.Concat(c.history[next:], c.history[:next])[max(0, historySize-c.total):]
	c.mu.Unlock()
	lines := make([]string, len(packets))
	for i, p := range packets {
		direction := map[bool]string{true: "out", false: "in "}[p.sent]
		at := time.Unix(0, p.unixNano).Format("15:04:05.000000")
		lines[i] = fmt.Sprintln(at, c.links[p.link], direction, p.describe())
	}
	return lines
}

// missed returns how many packets found the ring full since it was last called.
func (c *capture) missed() (uint32, error) {
	stats, err := unix.GetsockoptTpacketStats(c.fd, unix.SOL_PACKET, unix.PACKET_STATISTICS)
	return stats.Drops, err
}

// describe assumes what holds in the lab: no IP options, and no extension headers before TCP or UDP.
func (p packet) describe() string {
	h := p.header[:]
	protocol, addresses, payload := h[9], h[12:20], h[20:]
	if h[0]>>4 == ipv6.Version {
		protocol, addresses, payload = h[6], h[8:40], h[40:]
	}
	source, _ := netip.AddrFromSlice(addresses[:len(addresses)/2])
	destination, _ := netip.AddrFromSlice(addresses[len(addresses)/2:])
	be := binary.BigEndian
	ends := fmt.Sprint(netip.AddrPortFrom(source, be.Uint16(payload)), " > ",
		netip.AddrPortFrom(destination, be.Uint16(payload[2:])))
	switch protocol {
	case unix.IPPROTO_UDP:
		return fmt.Sprintf("udp %s length %d", ends, p.length)
	case unix.IPPROTO_TCP:
		var flags []string
		for bit, name := range []string{"FIN", "SYN", "RST", "PSH", "ACK"} {
			if payload[13]&(1<<bit) != 0 {
				flags = append(flags, name)
			}
		}
		return fmt.Sprintf("tcp %s %v seq %d ack %d length %d",
			ends, flags, be.Uint32(payload[4:]), be.Uint32(payload[8:]), p.length)
	}
	return fmt.Sprintf("protocol %d %s > %s begins % x", protocol, source, destination, payload[:2])
}
