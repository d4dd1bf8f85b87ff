package dataset

import (
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"

	"k8s.io/apimachinery/pkg/types"
)

const (
	// Port is the port of every Service and endpoint.
	Port = 8080
	// LocalNode is the node that the proxy runs on.
	LocalNode = "node-0000"
	// Gauges is the number of Services in each of a Cluster's two sets of gauges.
	Gauges = 30

	nodes             = 5000
	podsPerNode       = 250
	maxSliceEndpoints = 100
	namespaces        = 50
	// staticIPs is the start of the Service range, which the allocator leaves for last.
	staticIPs = 256
)

var (
	// PodRange holds every endpoint, in one /24 for each node.
	PodRange = netip.MustParsePrefix("10.128.0.0/10")
	// ServiceRange holds every ClusterIP. It is kubeadm's default.
	ServiceRange = netip.MustParsePrefix("10.96.0.0/12")
)

// Service is a ClusterIP Service and its endpoints.
type Service struct {
	Namespace, Name string
	UID             types.UID
	IP              netip.Addr
	UDP             bool // It has a UDP port beside its TCP port.
	Slices          []*Slice

	MorePorts int   // Further TCP ports, on which nothing answers.
	NodePort  int32 // Of its first port, if not 0.
	Affinity  bool
}

// Slice is an EndpointSlice.
type Slice struct {
	Service   *Service
	Name      string
	Endpoints []netip.Addr // Oldest first.
}

// Endpoints lists the endpoints of all the Service's slices.
func (s *Service) Endpoints() []netip.Addr {
	var all []netip.Addr
	for _, slice := range s.Slices {
		all = append(all, slice.Endpoints...)
	}
	return all
}

// Cluster is a profile's Services. It is not safe for concurrent use.
type Cluster struct {
	Services []*Service
	// Gauges come on top of the profile. Changes are timed on them: with two
	// or three endpoints, a few connections tell which endpoints are in use.
	Gauges, UDPGauges []*Service

	rand    *rand.Rand
	usedIPs map[netip.Addr]bool
	pods    [nodes]int
}

// Generate returns the same Cluster whenever it gets the same profile.
func Generate(p Profile) *Cluster {
	c := &Cluster{rand: rand.New(rand.NewPCG(1, 1)), usedIPs: map[netip.Addr]bool{}}
	for i := range Gauges {
		c.Gauges = append(c.Gauges, c.NewService(2+i%2))
		udp := c.NewService(2 + i%2)
		udp.UDP = true
		c.UDPGauges = append(c.UDPGauges, udp)
	}
	for i := range p.Services {
		c.Services = append(c.Services, c.NewService(p.endpointsOf(i)))
		c.Services[i].Affinity = p.Affinity
	}
	return c
}

// All lists the profile's Services and the gauges.
func (c *Cluster) All() []*Service {
	return slices.Concat(c.Services, c.Gauges, c.UDPGauges)
}

// NewService makes a Service whose name and addresses no other has.
func (c *Cluster) NewService(endpoints int) *Service {
	n := len(c.usedIPs)
	s := &Service{
		Namespace: fmt.Sprintf("team-%02d", n%namespaces),
		Name:      fmt.Sprintf("service-%05d", n),
		IP:        c.newClusterIP(),
	}
	s.UID = uid(s.Name)
	// Like the controller, give even an empty Service a slice.
	for len(s.Slices) == 0 || endpoints > 0 {
		slice := &Slice{Service: s, Name: fmt.Sprintf("%s-%05d", s.Name, len(s.Slices))}
		for range min(endpoints, maxSliceEndpoints) {
			slice.Endpoints = append(slice.Endpoints, c.NewEndpoint())
		}
		endpoints -= len(slice.Endpoints)
		s.Slices = append(s.Slices, slice)
	}
	return s
}

// NewEndpoint places a pod on a random node. A node hands out its addresses in turn.
func (c *Cluster) NewEndpoint() netip.Addr {
	node := c.rand.IntN(nodes)
	host := 2 + c.pods[node]%podsPerNode
	c.pods[node]++
	return offset(PodRange.Addr(), node<<8+host)
}

// Churn changes a random slice of the profile as a rollout or an autoscaler
// would. It returns the slice and its next endpoints, and leaves it to the
// caller to store them. A slice with fewer than two endpoints never shrinks.
func (c *Cluster) Churn() (*Slice, []netip.Addr) {
	service := c.Services[c.rand.IntN(len(c.Services))]
	slice := service.Slices[c.rand.IntN(len(service.Slices))]
	size := len(slice.Endpoints)
	switch kind := c.rand.IntN(4); {
	case size == 0, kind == 0 && size < maxSliceEndpoints:
		return slice, c.Turn(slice, 0, 1)
	case kind == 1 && size > 1:
		return slice, c.Turn(slice, 1, 0)
	default:
		return slice, c.Turn(slice, 1, 1)
	}
}

// Turn returns the slice's endpoints without the oldest few, and with new ones at the end.
func (c *Cluster) Turn(s *Slice, remove, add int) []netip.Addr {
	next := slices.Clone(s.Endpoints[remove:])
	for range add {
		next = append(next, c.NewEndpoint())
	}
	return next
}

// newClusterIP picks at random, as the API server's allocator does.
func (c *Cluster) newClusterIP() netip.Addr {
	size := 1 << (32 - ServiceRange.Bits())
	for {
		ip := offset(ServiceRange.Addr(), staticIPs+1+c.rand.IntN(size-staticIPs-2))
		if !c.usedIPs[ip] {
			c.usedIPs[ip] = true
			return ip
		}
	}
}

func number(a netip.Addr) uint32 { return binary.BigEndian.Uint32(a.AsSlice()) }

func offset(a netip.Addr, n int) netip.Addr {
	return netip.AddrFrom4([4]byte(binary.BigEndian.AppendUint32(nil, number(a)+uint32(n))))
}

func nodeOf(endpoint netip.Addr) int { return int(number(endpoint)-number(PodRange.Addr())) >> 8 }
