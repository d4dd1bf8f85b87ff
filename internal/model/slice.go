package model

import (
	"net/netip"
	"slices"
	"strings"
	"time"
	"unique"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"

	"github.com/sluice/sluice/pkg/ipfamily"
)

// Slice holds what a proxy needs of an EndpointSlice.
type Slice struct {
	Name      string
	Service   Name
	Owner     types.UID // of the controlling Service, if that has Service's name
	Family    ipfamily.Family
	Ports     []SlicePort
	Endpoints []Endpoint
	Triggered int64 // Unix nanoseconds of the change behind this version, or 0
	// pods has the name of each endpoint's pod. One string takes half the memory of many.
	pods string

	// WrongWeight is the value of AnnotationWeight, if that is wrong.
	WrongWeight string

	// StrayLabel is set if it has the label that hides a Service. kube-proxy 1.34 then skips it.
	StrayLabel bool
}

// SlicePort is the target port of the Service port with that name and protocol.
type SlicePort struct {
	Name     string
	Protocol Protocol
	Port     uint16
}

// Endpoint is one address of a slice.
type Endpoint struct {
	Addr   netip.Addr
	Node   nodeID
	Hints  *Hints
	Weight uint16

	Ready, Serving, Terminating bool
}

// nodeID is a node's name in one word. It is noNode for no name.
type nodeID unique.Handle[string]

var noNode nodeID

func idOfNode(name string) nodeID {
	if name == "" {
		return noNode
	}
	return nodeID(unique.Make(name))
}

func (id nodeID) name() string {
	if id == noNode {
		return ""
	}
	return unique.Handle[string](id).Value()
}

// podSeparator can be in no object's name.
const podSeparator = "/"

// podName returns "" for an endpoint that is no pod.
func podName(in *discoveryv1.Endpoint) string {
	if in.TargetRef == nil || in.TargetRef.Kind != "Pod" || strings.Contains(in.TargetRef.Name, podSeparator) {
		return ""
	}
	return in.TargetRef.Name
}

// Hints says which nodes or zones should use an endpoint.
type Hints struct{ Nodes, Zones []string }

// NewSlice returns nil for a slice that no Service rule can use.
func NewSlice(in *discoveryv1.EndpointSlice) *Slice {
	service := in.Labels[discoveryv1.LabelServiceName]
	_, headless := in.Labels[corev1.IsHeadlessService]
	family := ipfamily.Family(intern(string(in.AddressType)))
	if service == "" || headless || family != ipfamily.IPv4 && family != ipfamily.IPv6 {
		return nil
	}
	s := &Slice{
		Name:      in.Name,
		Service:   Name{Namespace: intern(in.Namespace), Name: service},
		Family:    family,
		Endpoints: make([]Endpoint, 0, len(in.Endpoints)),
	}
	_, s.StrayLabel = in.Labels[LabelProxyName]
	owner := metav1.GetControllerOfNoCopy(in)
	if owner != nil && owner.APIVersion == "v1" && owner.Kind == "Service" && owner.Name == service {
		s.Owner = owner.UID
	}
	if t, err := time.Parse(time.RFC3339Nano, in.Annotations[corev1.EndpointsLastChangeTriggerTime]); err == nil {
		s.Triggered = t.UnixNano()
	}
	for _, p := range in.Ports {
		port := SlicePort{
			Protocol: ParseProtocol(string(ptr.Deref(p.Protocol, ""))), Port: portNumber(ptr.Deref(p.Port, 0)),
		}
		if p.Name != nil && port.Port != 0 {
			port.Name = intern(*p.Name)
			s.Ports = append(s.Ports, port)
		}
	}
	weight, wrong := parseWeight(in.Annotations)
	s.WrongWeight = wrong
	pods := make([]string, 0, len(in.Endpoints))
	for i := range in.Endpoints {
		if e, ok := newEndpoint(&in.Endpoints[i]); ok && ipfamily.Of(e.Addr) == family {
			e.Weight = weight
			s.Endpoints, pods = append(s.Endpoints, e), append(pods, podName(&in.Endpoints[i]))
		}
	}
	s.pods = strings.Join(pods, podSeparator)
	return s
}

func newEndpoint(in *discoveryv1.Endpoint) (Endpoint, bool) {
	if len(in.Addresses) == 0 {
		return Endpoint{}, false
	}
	addr, ok := ParseAddr(in.Addresses[0])
	return Endpoint{
		Addr:        addr,
		Node:        idOfNode(ptr.Deref(in.NodeName, "")),
		Hints:       newHints(in.Hints),
		Ready:       ptr.Deref(in.Conditions.Ready, true),
		Serving:     ptr.Deref(in.Conditions.Serving, true),
		Terminating: ptr.Deref(in.Conditions.Terminating, false),
	}, ok
}

func newHints(in *discoveryv1.EndpointHints) *Hints {
	if in == nil || len(in.ForNodes)+len(in.ForZones) == 0 {
		return nil
	}
	h := &Hints{}
	for _, n := range in.ForNodes {
		h.Nodes = append(h.Nodes, intern(n.Name))
	}
	for _, z := range in.ForZones {
		h.Zones = append(h.Zones, intern(z.Name))
	}
	return h
}

func (h *Hints) nodes() []string {
	if h == nil {
		return nil
	}
	return h.Nodes
}

func (h *Hints) zones() []string {
	if h == nil {
		return nil
	}
	return h.Zones
}

func (h *Hints) compare(other *Hints) int {
	if c := slices.Compare(h.nodes(), other.nodes()); c != 0 {
		return c
	}
	return slices.Compare(h.zones(), other.zones())
}
