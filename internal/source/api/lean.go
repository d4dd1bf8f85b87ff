package api

import (
	"google.golang.org/protobuf/encoding/protowire"
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
)

// unread has the bulky fields of a protobuf message that the model never reads, by their
// numbers in the API's generated.proto files. An entry that is not nil names fields within that field.
type unread map[protowire.Number]unread

var (
	// metadata.managedFields and spec.selector
	unreadInService = unread{1: {17: nil}, 2: {2: nil}}
	// metadata.managedFields, and each endpoint's hostname, deprecatedTopology, zone and most of its targetRef
	unreadInSlice = unread{1: {17: nil}, 2: {3: nil, 4: {2: nil, 4: nil, 6: nil}, 5: nil, 7: nil}}
)

// leanDecoder decodes objects without their unread fields, which would take most of the time: see BenchmarkDecode.
type leanDecoder struct{ endpoints []discoveryv1.Endpoint }

// decode overwrites data. An EndpointSlice is valid only until the next call.
func (d *leanDecoder) decode(data []byte, into object) error {
	switch o := into.(type) {
	case *corev1.Service:
		data = unreadInService.cut(data)
	case *discoveryv1.EndpointSlice:
		data, o.Endpoints = unreadInSlice.cut(data), d.endpoints[:0]
		defer func() { d.endpoints = o.Endpoints }()
	}
	return into.Unmarshal(data)
}

// cut removes the fields in place. It leaves what is malformed for the decoder to refuse.
func (u unread) cut(data []byte) []byte {
	kept := data[:0]
	for {
		number, kind, size := protowire.ConsumeField(data)
		if size < 0 {
			return append(kept, data...)
		}
		if within, listed := u[number]; !listed || kind != protowire.BytesType {
			kept = append(kept, data[:size]...)
		} else if within != nil {
			_, _, tagSize := protowire.ConsumeTag(data)
			value, _ := protowire.ConsumeBytes(data[tagSize:])
			kept = protowire.AppendBytes(append(kept, data[:tagSize]...), within.cut(value))
		}
		data = data[size:]
	}
}
