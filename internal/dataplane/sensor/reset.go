package sensor

import (
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sluice/sluice/internal/dataplane/nftables/kernel"
	"github.com/sluice/sluice/internal/dataplane/nftables/ruleset"
	"github.com/sluice/sluice/pkg/ipfamily"
)

const (
	// resetTable exists only while some connection may be hanging, since its rules meet every packet.
	resetTable = Table + "-resets"
	// entryLife covers a client's longest pause between two retransmissions.
	entryLife = 130 * time.Second
	// afterConntrack is a priority before nat and before any firewall.
	afterConntrack = -190
)

// Connection is a TCP connection as its client addresses it.
type Connection struct{ Client, Frontend netip.AddrPort }

func (c Connection) key() string {
	return string(ruleset.Bytes{}.Addr(c.Client.Addr()).Port(c.Client.Port()).
		Addr(c.Frontend.Addr()).Port(c.Frontend.Port()))
}

// Resets listens for the endpoints of single connections, and resets those that hang.
// It belongs to one goroutine. Sensor.Close removes its table too.
type Resets struct {
	content
	table                  kernel.Table
	watched, heard, doomed *ruleset.Set
	usedAt                 time.Time // zero while there is no table
}

// NewResets returns Resets that have not touched the kernel yet.
func NewResets(family ipfamily.Family) *Resets {
	r := &Resets{table: kernel.Table{Family: family, Name: resetTable}}
	ends := ruleset.For(family).Ends(ruleset.Original)
	key := ruleset.Tuple{ends.Source, ends.SourcePort, ends.Destination, ends.DestinationPort}
	r.watched, r.heard, r.doomed = r.set("watched", large, key...), r.set("heard", large, key...),
		r.set("doomed", large, key...)
	rules := []ruleset.Rule{
		ruleset.Join(tcp, ruleset.Reply.Flows(), member(r.watched, ruleset.Is), ruleset.Note(r.heard, entryLife)),
		// A SYN is the start of another connection from the same port.
		ruleset.Join(ruleset.Flags(ruleset.SYN, 0), ruleset.Original.Flows(), member(r.doomed, ruleset.Is),
			ruleset.ResetTCP),
	}
	r.chain("prerouting", ruleset.Hook{Type: "filter", Number: unix.NF_INET_PRE_ROUTING, Priority: afterConntrack},
		rules...)
	r.chain("output", ruleset.Hook{Type: "filter", Number: unix.NF_INET_LOCAL_OUT, Priority: afterConntrack}, rules...)
	return r
}

// Set starts a new round. It listens for the endpoints of the watched connections, and
// answers the next packet of each doomed one with a reset.
func (r *Resets) Set(watched, doomed []Connection) error {
	b := kernel.NewBatch(r.table)
	switch idle := len(watched)+len(doomed) == 0; {
	case idle && r.usedAt.IsZero():
		return nil
	case idle && time.Since(r.usedAt) > entryLife:
		r.usedAt = time.Time{}
		return commit(removal(r.table))
	case idle: // The hooks stay for a while: the kernel drops queued packets whenever one goes.
	case r.usedAt.IsZero():
		b = r.replace(r.table)
		fallthrough
	default:
		r.usedAt = time.Now()
	}
	for set, connections := range map[*ruleset.Set][]Connection{r.watched: watched, r.heard: nil, r.doomed: doomed} {
		entries := make([]kernel.Entry, len(connections))
		for i, c := range connections {
			entries[i] = kernel.Entry{Element: ruleset.Element{Key: c.key()}, Left: entryLife}
		}
		b.FlushSet(set.Name)
		b.AddEntries(set, entries)
	}
	err := commit(b)
	if err != nil {
		r.usedAt = time.Time{}
	}
	return err
}

// Unheard says of each of this round's watched connections whether its endpoint has sent nothing.
func (r *Resets) Unheard(watched []Connection) (map[Connection]bool, error) {
	unheard := map[Connection]bool{}
	if len(watched) == 0 {
		return unheard, nil
	}
	reader, err := kernel.NewReader(r.table)
	if err != nil {
		return nil, err
	}
	defer reader.Close()
	for _, c := range watched {
		heard, err := reader.Has(r.heard.Name, c.key())
		if err != nil {
			return nil, err
		}
		// If another program has flushed the table, nothing was listened for.
		listened, err := reader.Has(r.watched.Name, c.key())
		if err != nil {
			return nil, err
		}
		unheard[c] = listened && !heard
	}
	return unheard, nil
}
