package nftables

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/sys/unix"
	"k8s.io/klog/v2"

	"github.com/sluice/sluice/internal/dataplane"
	"github.com/sluice/sluice/internal/dataplane/nftables/kernel"
	"github.com/sluice/sluice/internal/dataplane/nftables/layout"
	"github.com/sluice/sluice/internal/dataplane/nftables/ruleset"
	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/plan"
)

// portClient is a client of one of a Service's ports.
type portClient struct {
	service *model.Resolved
	port    *model.Port
	addr    netip.Addr
}

// pins has the endpoint of each client, and for how much longer.
type pins map[portClient]pin

type pin struct {
	endpoint netip.AddrPort
	left     time.Duration
}

// inheritAffinity copies the clients of kube-proxy, or of an earlier release, into
// the affinity sets, just before those are used. Without it clients would move
// once, which is no reason to fail a write.
func (p *plane) inheritAffinity(ctx context.Context, next *plan.Plan) {
	read := p.formerClients
	if p.fromKubeProxy {
		read = p.kubeProxyClients
	}
	clients, err := read(next)
	batch := kernel.NewBatch(p.table)
	for set, entries := range clients.entries(p.layout) {
		if p.fromKubeProxy {
			batch.FlushSet(set.Name) // What it has is from before a rollback.
		}
		batch.AddEntries(&set.Set, entries[:min(len(entries), layout.AffinityCapacity)])
	}
	if err == nil {
		_, err = p.session.Commit(batch)
	}
	if err != nil {
		klog.FromContext(ctx).Error(err, "Cannot take over ClientIP affinity; clients may move once")
	}
}

// entries returns what the affinity sets must have for these clients.
func (clients pins) entries(l *layout.Layout) map[*layout.Set][]kernel.Entry {
	pinners, left := map[*model.Port]layout.Pinner{}, map[*layout.Set]map[string]time.Duration{}
	for client, pin := range clients {
		if pinners[client.port] == nil {
			pinners[client.port] = l.MemoryOf(client.service).Pinner(client.port)
		}
		timeout := time.Duration(client.service.Service.AffinitySeconds) * time.Second
		pinners[client.port](client.addr, pin.endpoint, func(set *layout.Set, key string) {
			if left[set] == nil {
				left[set] = map[string]time.Duration{}
			}
			left[set][key] = max(left[set][key], min(pin.left, timeout))
		})
	}
	entries := map[*layout.Set][]kernel.Entry{}
	for set, keys := range left {
		for key, left := range keys {
			entries[set] = append(entries[set], kernel.Entry{Element: ruleset.Element{Key: key}, Left: left})
		}
	}
	return entries
}

// kubeProxyClients reads kube-proxy's sets, of which each endpoint has one. Where
// a client is in several of one port, the one last used wins.
func (p *plane) kubeProxyClients(next *plan.Plan) (pins, error) {
	clients := pins{}
	for name := range p.mirror.sets {
		named, endpoint, ok := parseKubeProxyName(name)
		r := next.Service(named.service)
		port := r.Port(model.ServicePort{Name: named.name, Protocol: named.protocol})
		if !ok || port == nil || r.Service.AffinitySeconds == 0 || !model.Contains(port.Serving, endpoint) {
			continue
		}
		err := p.mirror.reader.Elements(name, func(e kernel.Entry) {
			addr, _ := netip.AddrFromSlice([]byte(e.Key))
			if client := (portClient{r, port, addr}); addr.IsValid() && e.Left > clients[client].left {
				clients[client] = pin{endpoint, e.Left}
			}
		})
		if err != nil {
			return nil, err
		}
	}
	return clients, nil
}

// formerClients reads the maps that layout.FormerClients describes.
func (p *plane) formerClients(next *plan.Plan) (pins, error) {
	ports := map[string]map[string]portClient{} // by map and number
	for name, r := range next.Services() {
		for i := 0; r.Service.AffinitySeconds > 0 && i < len(r.Ports); i++ {
			set, number := layout.FormerClients(name, r.Ports[i].ServicePort)
			if _, exists := p.mirror.sets[set]; !exists {
				continue
			}
			if ports[set] == nil {
				ports[set] = map[string]portClient{}
			}
			ports[set][string(ruleset.Bytes{}.Number(number))] = portClient{service: r, port: &r.Ports[i]}
		}
	}
	clients := pins{}
	for set, byNumber := range ports {
		err := p.mirror.reader.Elements(set, func(e kernel.Entry) {
			size := min(len(e.Key), len(e.Value)) // of an address
			client, known := byNumber[e.Key[size:]]
			if !known {
				return
			}
			client.addr, _ = netip.AddrFromSlice([]byte(e.Key[:size]))
			pod, _ := netip.AddrFromSlice([]byte(e.Value))
			serving := client.port.Serving
			i, _ := slices.BinarySearchFunc(serving, netip.AddrPortFrom(pod, 0), netip.AddrPort.Compare)
			if i < len(serving) && serving[i].Addr() == pod {
				clients[client] = pin{serving[i], e.Left}
			}
		})
		if err != nil {
			return nil, err
		}
	}
	return clients, nil
}

// shortenAffinity follows a write. Where a Service's time-out has become shorter,
// it leaves no known client more than that. At the start the earlier time-outs are
// not known, so it looks at all.
func (p *plane) shortenAffinity(ctx context.Context, change dataplane.Change) {
	shortened := map[*layout.Set][]layout.Memory{}
	for name := range change.Services {
		r := change.Plan.Service(name)
		if r == nil || r.Service.AffinitySeconds == 0 {
			continue
		}
		if p.written == nil || hadLongerAffinity(p.written.Service(name), r) {
			memory := p.layout.MemoryOf(r)
			shortened[memory.High] = append(shortened[memory.High], memory)
		}
	}
	for set, memories := range shortened {
		// An entry may expire between the reading and the write.
		const attempts = 3
		err := p.shorten(set, memories)
		for i := 1; i < attempts && errors.Is(err, unix.ENOENT); i++ {
			err = p.shorten(set, memories)
		}
		if err != nil {
			klog.FromContext(ctx).Error(err, "Cannot apply a shorter affinity time-out to idle clients")
		}
	}
}

// hadLongerAffinity also holds for a Service that had none, since it may have had before that.
func hadLongerAffinity(old, r *model.Resolved) bool {
	return old != nil && (old.Service.AffinitySeconds == 0 || old.Service.AffinitySeconds > r.Service.AffinitySeconds)
}

func (p *plane) shorten(set *layout.Set, memories []layout.Memory) error {
	timeoutOf, late := layout.Timeouts(memories), map[string]time.Duration{}
	err := p.mirror.reader.Elements(set.Name, func(e kernel.Entry) {
		// The kernel rounds a time-out to its clock's ticks.
		if timeout := timeoutOf(e.Key); timeout > 0 && e.Left > timeout+10*time.Millisecond {
			late[e.Key] = timeout
		}
	})
	if err != nil {
		return err
	}
	entries, batch := make([]kernel.Entry, 0, len(late)), kernel.NewBatch(p.table)
	for key, timeout := range late {
		entries = append(entries, kernel.Entry{Element: ruleset.Element{Key: key}, Left: timeout})
	}
	batch.ReplaceEntries(&set.Set, entries)
	_, err = p.session.Commit(batch)
	return err
}
