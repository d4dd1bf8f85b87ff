package api

import (
	"slices"

	"google.golang.org/protobuf/encoding/protowire"
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
)

// Field numbers, from the API's generated.proto files.
const (
	objectMetadata    = 1
	metaManagedFields = 17

	serviceSpec  = 2
	specSelector = 2

	sliceEndpoints     = 2
	endpointAddresses  = 1
	endpointConditions = 2
	endpointHostname   = 3
	endpointTargetRef  = 4
	endpointTopology   = 5
	endpointNodeName   = 6
	endpointZone       = 7

	conditionReady       = 1
	conditionTerminating = 3
)

// leanDecoder decodes protobuf, and leaves out the bulky fields that the model
// never reads. Every field that it does not know goes to the API's own code.
// An EndpointSlice is valid only until the decoder's next use.
type leanDecoder struct {
	endpoints []discoveryv1.Endpoint
	values    []endpointValues
}

// endpointValues is what an Endpoint points to. The API's code would allocate each.
type endpointValues struct {
	address    [1]string
	nodeName   string
	conditions [conditionTerminating + 1]bool
}

type unmarshaler interface{ Unmarshal([]byte) error }

func (d *leanDecoder) decode(data []byte, into message) error {
	switch o := into.(type) {
	case *corev1.Service:
		return sift(data, o, func(number protowire.Number, value []byte) (bool, error) {
			switch number {
			case objectMetadata:
				return true, without(metaManagedFields, value, &o.ObjectMeta)
			case serviceSpec:
				return true, without(specSelector, value, &o.Spec)
			}
			return false, nil
		})
	case *discoveryv1.EndpointSlice:
		const typical = 16
		d.endpoints, d.values = slices.Grow(d.endpoints[:0], typical), slices.Grow(d.values[:0], typical)
		err := sift(data, o, func(number protowire.Number, value []byte) (bool, error) {
			switch number {
			case objectMetadata:
				return true, without(metaManagedFields, value, &o.ObjectMeta)
			case sliceEndpoints:
				return true, d.addEndpoint(value)
			}
			return false, nil
		})
		o.Endpoints = d.endpoints
		return err
	}
	return into.Unmarshal(data)
}

func (d *leanDecoder) addEndpoint(data []byte) error {
	// When values grows, earlier endpoints keep the old array.
	d.endpoints, d.values = append(d.endpoints, discoveryv1.Endpoint{}), append(d.values, endpointValues{})
	e, values := &d.endpoints[len(d.endpoints)-1], &d.values[len(d.values)-1]
	return sift(data, e, func(number protowire.Number, value []byte) (bool, error) {
		switch number {
		case endpointAddresses:
			if e.Addresses == nil {
				e.Addresses = values.address[:0]
			}
			e.Addresses = append(e.Addresses, string(value))
		case endpointNodeName:
			values.nodeName, e.NodeName = string(value), &values.nodeName
		case endpointConditions:
			return true, values.setConditions(value, &e.Conditions)
		case endpointHostname, endpointTargetRef, endpointTopology, endpointZone:
		default:
			return false, nil
		}
		return true, nil
	})
}

// setConditions knows the usual encoding, in which each takes two bytes.
func (v *endpointValues) setConditions(data []byte, c *discoveryv1.EndpointConditions) error {
	fields := [...]**bool{conditionReady: &c.Ready, &c.Serving, &c.Terminating}
	for ; len(data) >= 2; data = data[2:] {
		number, kind := protowire.DecodeTag(uint64(data[0]))
		if kind != protowire.VarintType || number < conditionReady || number > conditionTerminating || data[1] > 1 {
			break
		}
		v.conditions[number], *fields[number] = data[1] == 1, &v.conditions[number]
	}
	return c.Unmarshal(data)
}

// without decodes all of a message but one field.
func without(unread protowire.Number, data []byte, into unmarshaler) error {
	return sift(data, into, func(number protowire.Number, _ []byte) (bool, error) { return number == unread, nil })
}

// sift offers take each length-delimited field of a message, and decodes the
// fields that it leaves into rest. Protobuf lets a message be decoded in parts.
func sift(data []byte, rest unmarshaler,
	take func(number protowire.Number, value []byte) (taken bool, err error)) error {
	for len(data) > 0 {
		number, kind, size := protowire.ConsumeField(data)
		if size < 0 {
			return protowire.ParseError(size)
		}
		var taken bool
		var err error
		if kind == protowire.BytesType {
			_, _, tagSize := protowire.ConsumeTag(data)
			value, _ := protowire.ConsumeBytes(data[tagSize:])
			taken, err = take(number, value)
		}
		if err == nil && !taken {
			err = rest.Unmarshal(data[:size])
		}
		if err != nil {
			return err
		}
		data = data[size:]
	}
	return nil
}
