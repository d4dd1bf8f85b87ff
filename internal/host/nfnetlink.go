package host

import (
	"encoding/binary"
	"errors"
	"time"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"github.com/sluice/sluice/pkg/iptrestore"
)

// From linux/netfilter/nfnetlink_acct.h.
const (
	acctNew     = unix.NFNL_SUBSYS_ACCT << 8
	acctGet     = unix.NFNL_SUBSYS_ACCT<<8 | 1
	acctName    = 1
	acctPackets = 2
)

const (
	nfHeaderSize = 4
	nfTimeout    = 30 * time.Second // Deleting a large table takes seconds.
)

// nfMessage builds a netfilter request with one string attribute, or none.
func nfMessage(kind netlink.HeaderType, flags netlink.HeaderFlags, family uint8, resource, attribute uint16, value string) netlink.Message {
	data := binary.BigEndian.AppendUint16([]byte{family, unix.NFNETLINK_V0}, resource)
	if value != "" {
		attrs := netlink.NewAttributeEncoder()
		attrs.String(attribute, value)
		encoded, _ := attrs.Encode() // It fails only on a value of 64 kB.
		data = append(data, encoded...)
	}
	return netlink.Message{Header: netlink.Header{Type: kind, Flags: netlink.Request | flags}, Data: data}
}

func nfExchange(requests ...netlink.Message) ([]netlink.Message, error) {
	conn, err := netlink.Dial(unix.NETLINK_NETFILTER, nil)
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	if err := conn.SetDeadline(time.Now().Add(nfTimeout)); err != nil {
		return nil, err
	}
	if _, err := conn.SendMessages(requests); err != nil {
		return nil, err
	}
	return conn.Receive()
}

// ensureCounter creates an nfacct object, unless it exists.
func ensureCounter(name string) error {
	_, err := nfExchange(nfMessage(acctNew, netlink.Create|netlink.Acknowledge, unix.AF_UNSPEC, 0, acctName, name))
	if errors.Is(err, unix.EBUSY) || errors.Is(err, unix.EEXIST) {
		return nil
	}
	return err
}

// CountedPackets returns the packet count of each nfacct object, by name. It asks
// for a dump: the answer about a single object is marked as the first of
// several, and nothing follows it.
func CountedPackets() (map[string]uint64, error) {
	replies, err := nfExchange(nfMessage(acctGet, netlink.Dump, unix.AF_UNSPEC, 0, 0, ""))
	if err != nil {
		return nil, err
	}
	counts := make(map[string]uint64, len(replies))
	for _, reply := range replies {
		attrs, err := netlink.NewAttributeDecoder(reply.Data[min(len(reply.Data), nfHeaderSize):])
		if err != nil {
			return nil, err
		}
		attrs.ByteOrder = binary.BigEndian
		name, packets := "", uint64(0)
		for attrs.Next() {
			switch attrs.Type() {
			case acctName:
				name = attrs.String()
			case acctPackets:
				packets = attrs.Uint64()
			}
		}
		if err := attrs.Err(); err != nil {
			return nil, err
		}
		counts[name] = packets
	}
	return counts, nil
}

func deleteTable(family iptrestore.Family, table string) error {
	protocol := uint8(unix.NFPROTO_IPV4)
	if family == iptrestore.IPv6 {
		protocol = unix.NFPROTO_IPV6
	}
	_, err := nfExchange(
		nfMessage(unix.NFNL_MSG_BATCH_BEGIN, 0, unix.AF_UNSPEC, unix.NFNL_SUBSYS_NFTABLES, 0, ""),
		nfMessage(unix.NFNL_SUBSYS_NFTABLES<<8|unix.NFT_MSG_DELTABLE, netlink.Acknowledge, protocol, 0, unix.NFTA_TABLE_NAME, table),
		nfMessage(unix.NFNL_MSG_BATCH_END, 0, unix.AF_UNSPEC, unix.NFNL_SUBSYS_NFTABLES, 0, ""),
	)
	return err
}
