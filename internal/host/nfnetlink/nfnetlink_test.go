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

func TestACommitShowsInADump(t *testing.T) {
	var conn Conn
	defer conn.Close()
	if _, err := conn.MakeRoom(1 << 16); err != nil {
		t.Fatal(err)
	}
	table := Table{unix.NFPROTO_IPV6, "test"}
	// The last message is about a chain, and the one before it about the table.
	commit := func(operation uint16) error {
		var e Encoder
		name := func() { e.Name(unix.NFTA_TABLE_NAME, table.Name) }
		e.Message(unix.NFT_MSG_NEWTABLE, unix.NLM_F_CREATE, 1, table.Protocol, name)
		e.Message(operation, 0, 2, table.Protocol, func() { name(); e.Name(unix.NFTA_CHAIN_NAME, "chain") })
		return conn.Transact([][]byte{e}, true)
	}
	chains := func() (names []string) {
		visit := func(a Attrs) { names = append(names, a.Name(unix.NFTA_CHAIN_NAME)) }
		if _, err := conn.Dump(table, unix.NFT_MSG_GETCHAIN, visit); err != nil {
			t.Fatal(err)
		}
		return names
	}
	rejection, ok := errors.AsType[*Rejection](commit(unix.NFT_MSG_DELCHAIN))
	if !ok || *rejection != (Rejection{unix.ENOENT, "chain chain"}) || chains() != nil {
		t.Errorf("deleting a missing chain: %v, and there are %q", rejection, chains())
	}
	if err := commit(unix.NFT_MSG_NEWCHAIN); err != nil || !slices.Equal(chains(), []string{"chain"}) {
		t.Errorf("adding a chain: %v, and there are %q", err, chains())
	}
}

func TestAnAnswerThatNeverComesEndsInATimeout(t *testing.T) {
	conn := Conn{timeout: 10 * time.Millisecond}
	defer conn.Close()
	silent := netlink.Message{Header: netlink.Header{Type: netlink.Noop, Flags: netlink.Request}}
	if _, err := conn.Execute(silent); !errors.Is(err, os.ErrDeadlineExceeded) {
		t.Errorf("got %v", err)
	}
}
