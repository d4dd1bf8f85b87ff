package api

import (
	"encoding/json"
	"errors"
	"io/fs"
	"math/rand/v2"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"sync"

	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/klog/v2"
	"k8s.io/utils/ptr"
)

// keptServers bounds the list of servers.
const keptServers = 16

// servers remembers where API servers have been: the endpoints of default/kubernetes, and the
// peers of connections that worked. One that leaves the endpoints stays, as it may be the first to return.
type servers struct {
	// file, unless it is empty, carries the list through a restart.
	file string
	// host is the kubeconfig's server. The file's list counts only for the same one.
	host string

	mu   sync.Mutex
	list []netip.AddrPort // the latest first
}

type serversFile struct {
	Host    string           `json:"host"`
	Servers []netip.AddrPort `json:"servers"`
}

func loadServers(file, host string) *servers {
	s := &servers{file: file, host: host}
	if err := s.load(); err != nil && !errors.Is(err, fs.ErrNotExist) {
		klog.ErrorS(err, "Cannot read the API servers of the last run; learning them anew", "path", file)
	}
	return s
}

func (s *servers) load() error {
	data, err := os.ReadFile(s.file)
	if err != nil {
		return err
	}
	var saved serversFile
	if err := json.Unmarshal(data, &saved); err != nil || saved.Host != s.host {
		return err
	}
	s.list = saved.Servers[:min(len(saved.Servers), keptServers)]
	return nil
}

func (s *servers) all() []netip.AddrPort {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.list
}

func (s *servers) add(addresses ...netip.AddrPort) {
	s.mu.Lock()
	defer s.mu.Unlock()
	known := true
	for _, address := range addresses {
		known = known && slices.Contains(s.list, address)
		s.list = toFront(s.list, address, keptServers)
	}
	if known || s.file == "" {
		return
	}
	if err := s.save(); err != nil {
		klog.V(1).InfoS("Cannot keep the API servers' addresses for a restart", "err", err)
	}
}

func (s *servers) save() error {
	dir := filepath.Dir(s.file)
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	next, err := os.CreateTemp(dir, filepath.Base(s.file))
	if err != nil {
		return err
	}
	defer os.Remove(next.Name())
	if err := errors.Join(json.NewEncoder(next).Encode(serversFile{s.host, s.list}), next.Close()); err != nil {
		return err
	}
	return os.Rename(next.Name(), s.file)
}

// learn takes the endpoints from a slice of default/kubernetes, and ignores any other.
func (s *servers) learn(slice *discoveryv1.EndpointSlice) {
	if slice.Namespace != metav1.NamespaceDefault || slice.Labels[discoveryv1.LabelServiceName] != "kubernetes" {
		return
	}
	var found []netip.AddrPort
	for _, port := range slice.Ports {
		if port.Port == nil || len(slice.Ports) > 1 && ptr.Deref(port.Name, "") != "https" {
			continue
		}
		for _, endpoint := range slice.Endpoints {
			for _, text := range endpoint.Addresses {
				if addr, err := netip.ParseAddr(text); err == nil {
					found = append(found, netip.AddrPortFrom(addr, uint16(*port.Port)))
				}
			}
		}
	}
	// Nodes that lose the same server must not all turn to the same other one.
	rand.Shuffle(len(found), func(i, j int) { found[i], found[j] = found[j], found[i] })
	s.add(found...)
}
