package nfnetlink

import (
	"errors"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"github.com/sluice/sluice/internal/host/nstest"
)

func TestMain(m *testing.M) { nstest.Main(m) }

func tableRequest(operation uint8, flags netlink.HeaderFlags) netlink.Message {
	return Request(unix.NFNL_SUBSYS_NFTABLES, operation, unix.NFPROTO_IPV6, flags, String(unix.NFTA_TABLE_NAME, "test"))
}

func TestACommitShowsInAQuery(t *testing.T) {
	if err := Commit(tableRequest(unix.NFT_MSG_DELTABLE, 0)); !errors.Is(err, unix.ENOENT) {
		t.Errorf("deleting a missing table: %v", err)
	}
	if err := Commit(tableRequest(unix.NFT_MSG_NEWTABLE, netlink.Create)); err != nil {
		t.Fatal(err)
	}
	var names []string
	err := Query(tableRequest(unix.NFT_MSG_GETTABLE, netlink.Dump), func(d *netlink.AttributeDecoder) {
		for d.Next() {
			if d.Type() == unix.NFTA_TABLE_NAME {
				names = append(names, d.String())
			}
		}
	})
	if err != nil || !slices.Equal(names, []string{"test"}) {
		t.Errorf("got %q, %v", names, err)
	}
	if err := Commit(tableRequest(unix.NFT_MSG_DELTABLE, 0)); err != nil {
		t.Errorf("deleting the table: %v", err)
	}
}

func TestAnAnswerThatNeverComesEndsInATimeout(t *testing.T) {
	conn, err := Dial()
	if err != nil {
		t.Fatal(err)
	}
	defer conn.Close()
	conn.timeout = 10 * time.Millisecond
	silent := netlink.Message{Header: netlink.Header{Type: netlink.Noop, Flags: netlink.Request}}
	if _, err := conn.Execute(silent); !errors.Is(err, os.ErrDeadlineExceeded) {
		t.Errorf("got %v", err)
	}
}
