// Package sensor is failover's part in the kernel. It notes which endpoints answer
// their clients and which do not, and holds back a refusal so that the client's next
// SYN can reach another endpoint.
//
// It is a table of nftables beside either data plane, since it needs nothing of a
// plane but conntrack's record. iptables has no sets with such keys, and no hook
// that comes after nat.
package sensor

import (
	"errors"
	"fmt"
	"net/netip"
	"sync"
	"time"

	"github.com/sluice/sluice/internal/dataplane/nftables/kernel"
	"github.com/sluice/sluice/internal/dataplane/nftables/ruleset"
	"github.com/sluice/sluice/internal/host/nfnetlink"
	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/plan"
	"github.com/sluice/sluice/pkg/ipfamily"
)

// Table is the name of the table in each family.
const Table = "sluice-failover"

// The table of a Sluice that was killed holds nothing back once its lease has ended.
const leaseTime, renewEvery = time.Minute, 25 * time.Second

// Endpoint is one port of an address that Service traffic goes to.
type Endpoint struct {
	Protocol model.Protocol
	netip.AddrPort
}

// Complaint says that a client has got no answer from an endpoint, or a refusal.
type Complaint struct {
	Endpoint Endpoint
	Client   netip.Addr
	At       time.Time
}

// Sensor keeps one family's table. One goroutine calls Keep, SetRetried and Close; any may read.
type Sensor struct {
	table  kernel.Table
	layout *layout

	session  *kernel.Session // nil until the first Keep
	written  bool            // the kernel has the table as of the last Keep
	retried  map[plan.Frontend]bool
	changes  map[plan.Frontend]bool // the frontends whose element the kernel has wrong
	renewAt  time.Time
	foreign  uint32 // kernel.Session.ForeignCommits when the table was last seen whole
	lookedAt time.Time

	reading sync.Mutex
	reader  *kernel.Reader
}

// New returns a Sensor that has not touched the kernel yet.
func New(family ipfamily.Family) *Sensor {
	return &Sensor{
		table: kernel.Table{Family: family, Name: Table}, layout: newLayout(family),
		retried: map[plan.Frontend]bool{}, changes: map[plan.Frontend]bool{},
	}
}

// SetRetried says whether a TCP frontend has another endpoint to offer a client that one has refused.
func (s *Sensor) SetRetried(f plan.Frontend, retried bool) {
	if s.retried[f] != retried {
		toggle(s.retried, f)
		toggle(s.changes, f)
	}
}

func toggle(set map[plan.Frontend]bool, f plan.Frontend) {
	if set[f] {
		delete(set, f)
	} else {
		set[f] = true
	}
}

// Keep writes the table or what has changed in it, renews the lease, and repairs what
// other programs have done. Call it at least every few seconds.
func (s *Sensor) Keep() (err error) {
	defer func() { s.written = err == nil }()
	if s.session == nil {
		s.session, err = kernel.DialAside()
	}
	if err != nil {
		return err
	}
	whole, err := s.whole()
	if err != nil {
		return err
	}
	b, changes := kernel.NewBatch(s.table), s.changes
	if !whole {
		b, changes, s.renewAt = s.layout.replace(s.table), s.retried, time.Time{}
	}
	added, deleted := map[*ruleset.Set][]ruleset.Element{}, map[*ruleset.Set][]ruleset.Element{}
	for f := range changes {
		if set, element := s.layout.element(f); s.retried[f] {
			added[set] = append(added[set], element)
		} else {
			deleted[set] = append(deleted[set], element)
		}
	}
	for _, set := range []*ruleset.Set{s.layout.addresses, s.layout.nodePorts} {
		b.DeleteElements(set, deleted[set])
		b.AddElements(set, added[set])
	}
	if time.Now().After(s.renewAt) && len(s.retried) > 0 {
		b.FlushSet(s.layout.lease.Name)
		b.AddEntries(s.layout.lease, []kernel.Entry{{Element: ruleset.Element{Key: leaseKey}, Left: leaseTime}})
		s.renewAt = time.Now().Add(renewEvery)
	}
	if len(s.changes) > 0 {
		s.changes = map[plan.Frontend]bool{}
	}
	if _, err := s.session.Commit(b); err != nil {
		return fmt.Errorf("write the table %s: %w", Table, err)
	}
	return nil
}

// whole reports whether the kernel has the table's chains as they were written. It
// looks only after another program has committed, and at most once a second.
func (s *Sensor) whole() (bool, error) {
	if s.written && time.Since(s.lookedAt) < time.Second {
		return true, nil
	}
	s.lookedAt = time.Now()
	foreign, err := s.session.ForeignCommits()
	if err != nil || !s.written || foreign == s.foreign {
		s.foreign = foreign
		return s.written, err
	}
	s.foreign = foreign
	whole := true
	err = s.read(func(r *kernel.Reader) error {
		for _, chain := range s.layout.chains {
			digest, err := r.Digest(chain.Name)
			if err != nil {
				return err
			}
			whole = whole && digest == ruleset.DigestOf(chain.Rules())
		}
		return nil
	})
	return whole, err
}

// InKernel reports whether the last Keep has worked.
func (s *Sensor) InKernel() bool { return s.written }

// Close removes the family's tables.
func (s *Sensor) Close() (err error) {
	if s.session != nil {
		err = errors.Join(Remove(s.table.Family), s.session.Close())
	}
	s.reading.Lock()
	defer s.reading.Unlock()
	if s.reader != nil {
		err = errors.Join(err, s.reader.Close())
	}
	return err
}

// Remove deletes a family's tables, if it has any.
func Remove(family ipfamily.Family) error {
	return errors.Join(remove(kernel.Table{Family: family, Name: Table}),
		remove(kernel.Table{Family: family, Name: resetTable}))
}

func remove(table kernel.Table) error {
	exists := false
	reader, err := kernel.NewReader(table)
	if err == nil {
		defer reader.Close()
		exists, _, err = reader.State()
	}
	switch {
	case exists:
		return commit(removal(table))
	case nfnetlink.Absent(err):
		return nil
	}
	return err
}

// commit writes a Batch on a socket of its own.
func commit(b *kernel.Batch) error {
	session, err := kernel.DialAside()
	if err != nil {
		return err
	}
	_, err = session.Commit(b)
	return errors.Join(err, session.Close())
}

func (s *Sensor) read(use func(*kernel.Reader) error) (err error) {
	s.reading.Lock()
	defer s.reading.Unlock()
	if s.reader == nil {
		reader, err := kernel.NewReader(s.table)
		if err != nil {
			return err
		}
		s.reader = reader
	}
	err = use(s.reader)
	if err != nil { // Replies may be left unread.
		err, s.reader = errors.Join(err, s.reader.Close()), nil
	}
	return err
}

// Complaints returns those of the last second.
func (s *Sensor) Complaints() (list []Complaint, err error) {
	err = s.read(func(r *kernel.Reader) error {
		now := time.Now()
		return r.Elements(s.layout.complaints.Name, func(e kernel.Entry) {
			endpoint, client := s.layout.parsePair(e.Key)
			list = append(list, Complaint{endpoint, client, now.Add(e.Left - complaintLife)})
		})
	})
	return list, err
}

// notedAt returns when an entry that lives so long was made or refreshed, or zero if there is none.
func (s *Sensor) notedAt(set *ruleset.Set, key string, life time.Duration) (at time.Time, err error) {
	err = s.read(func(r *kernel.Reader) error {
		left, err := r.Left(set.Name, key)
		if left > 0 {
			at = time.Now().Add(left - life)
		}
		return err
	})
	return at, err
}

// Complains reports whether there is a Complaint of a client about an endpoint.
func (s *Sensor) Complains(e Endpoint, client netip.Addr) (bool, error) {
	at, err := s.notedAt(s.layout.complaints, pairKey(e, client), complaintLife)
	return !at.IsZero(), err
}

// Refused reports whether a Complaint is of a refusal or an ICMP error, and not of silence.
func (s *Sensor) Refused(c Complaint) (bool, error) {
	at, err := s.notedAt(s.layout.refusals, pairKey(c.Endpoint, c.Client), complaintLife)
	return !at.IsZero(), err
}

// LastAnswer returns when an endpoint last answered anybody. That is zero if it is
// longer ago than Memory, or for UDP than Quiet.
func (s *Sensor) LastAnswer(e Endpoint) (time.Time, error) {
	return s.notedAt(s.layout.answers, string(endpointKey(e)), answerLife(e.Protocol))
}

// LastAnswerTo returns when an endpoint last answered one client, or zero if that is longer ago than Memory.
func (s *Sensor) LastAnswerTo(e Endpoint, client netip.Addr) (time.Time, error) {
	return s.notedAt(s.layout.clients, pairKey(e, client), Memory)
}
