package api

import (
	"bufio"
	"bytes"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"

	"google.golang.org/protobuf/encoding/protowire"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	kjson "sigs.k8s.io/json"
)

// eventDecoder reads the body of a watch. It takes the place of the REST
// client's watch, which turns a time-out into an empty watch without an error.
type eventDecoder struct {
	body      io.ReadCloser
	newObject func() object
	// ended is told why the stream ended.
	ended func(error)

	fields fieldReader
	json   *json.Decoder
}

func newEventDecoder(body io.ReadCloser, newObject func() object, ended func(error)) *eventDecoder {
	return &eventDecoder{body: body, newObject: newObject, ended: ended, fields: fieldReader{r: bufio.NewReader(body)}}
}

// Decode returns the next event. A stream that breaks off ends with io.EOF, on
// which the Reflector resumes the watch; any other error makes it list again.
func (d *eventDecoder) Decode() (watch.EventType, runtime.Object, error) {
	event, err := d.next()
	if err != nil {
		d.ended(err)
		if isGarbled(err) {
			return "", nil, err
		}
		return "", nil, io.EOF
	}
	var o message = d.newObject()
	if watch.EventType(event.Type) == watch.Error {
		o = &metav1.Status{}
	}
	if envelope, isProtobuf := bytes.CutPrefix(event.Object.Raw, []byte(protobufMagic)); isProtobuf {
		var raw []byte
		raw, err = field(unknownRaw, envelope)
		if err == nil {
			err = new(leanDecoder).decode(raw, o) // The Reflector may still be using the last object.
		}
	} else {
		err = kjson.UnmarshalCaseSensitivePreserveInts(event.Object.Raw, o)
	}
	if err != nil {
		err = garbled{err}
		d.ended(err)
	}
	return watch.EventType(event.Type), o, err
}

// next reads a JSON object, or a protobuf message behind its 32-bit length.
func (d *eventDecoder) next() (event metav1.WatchEvent, err error) {
	if d.json == nil {
		start, err := d.fields.r.Peek(4)
		if err != nil {
			return event, err
		}
		if size := binary.BigEndian.Uint32(start); size <= maxField {
			frame, err := d.fields.value(4 + uint64(size))
			if err != nil {
				return event, err
			}
			return parseFrame(frame[4:])
		}
		d.json = json.NewDecoder(d.fields.r)
	}
	err = d.json.Decode(&event)
	return event, err
}

// parseFrame is event.Unmarshal without a copy of the object.
func parseFrame(frame []byte) (event metav1.WatchEvent, err error) {
	const eventObject, extensionRaw = 2, 1
	err = sift(frame, &event, func(number protowire.Number, value []byte) (taken bool, err error) {
		taken = number == eventObject
		if taken {
			event.Object.Raw, err = field(extensionRaw, value)
		}
		return taken, err
	})
	if err != nil {
		err = garbled{err}
	}
	return event, err
}

// field returns one length-delimited field of a message.
func field(wanted protowire.Number, data []byte) (found []byte, err error) {
	err = sift(data, ignored{}, func(number protowire.Number, value []byte) (bool, error) {
		if number == wanted {
			found = value
		}
		return true, nil
	})
	return found, err
}

type ignored struct{}

func (ignored) Unmarshal([]byte) error { return nil }

// Close ends a Decode that is waiting.
func (d *eventDecoder) Close() { _ = d.body.Close() }

// garbled is the error of an event that arrived whole, and cannot be read.
type garbled struct{ error }

func (g garbled) Error() string { return fmt.Sprint("an unreadable watch event: ", g.error) }

func isGarbled(err error) bool {
	switch err.(type) { //nolint:errorlint // These come straight from the decoders.
	case garbled, *json.SyntaxError, *json.UnmarshalTypeError:
		return true
	}
	return false
}
