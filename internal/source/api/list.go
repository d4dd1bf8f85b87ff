package api

import (
	"bufio"
	"bytes"
	"cmp"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	kjson "sigs.k8s.io/json"
)

// The parts of Kubernetes' protobuf encoding that frame a list: a magic
// prefix, then a runtime.Unknown whose raw field is the list.
const (
	protobufMagic = "k8s\x00"
	unknownRaw    = 2
	listMetadata  = 1
	listItems     = 2
	wireBytes     = 2

	// maxField is far above any object that etcd stores. It keeps a garbled
	// length from becoming an allocation.
	maxField = 64 << 20
)

var errRepeatedItems = errors.New("the answer has two lists of items")

// decodeList hands each item of a protobuf or JSON list to emit, holding only
// one at a time. A list that is cut short is an error, since the missing
// items would count as deleted. An item is valid only during the call. The
// library would hold the whole answer and every object: see BenchmarkDecode.
func decodeList(body io.Reader, newObject func() object, emit func(object)) (metav1.ListMeta, error) {
	r := bufio.NewReaderSize(body, 64<<10)
	decode := decodeJSONList
	if magic, _ := r.Peek(len(protobufMagic)); bytes.Equal(magic, []byte(protobufMagic)) {
		decode = decodeProtobufList
	}
	meta, err := decode(r, newObject, emit)
	if err == nil && meta.ResourceVersion == "" {
		err = errors.New("the answer has no resourceVersion")
	}
	if errors.Is(err, io.EOF) {
		err = io.ErrUnexpectedEOF
	}
	if err != nil {
		err = fmt.Errorf("reading the list: %w", err)
	}
	return meta, err
}

func decodeProtobufList(r *bufio.Reader, newObject func() object, emit func(object)) (meta metav1.ListMeta, err error) {
	fields := &fieldReader{r: r}
	size, err := fields.enterList()
	if err != nil {
		return meta, err
	}
	var lean leanDecoder
	end := fields.offset + size
	for fields.offset < end {
		number, data, err := fields.next()
		if err != nil {
			return meta, err
		}
		switch number {
		case listMetadata:
			err = meta.Unmarshal(data)
		case listItems:
			o := newObject()
			err = lean.decode(data, o)
			if err == nil {
				emit(o)
			}
		}
		if err != nil {
			return meta, err
		}
	}
	if fields.offset != end {
		return meta, errors.New("the items do not end where the list does")
	}
	return meta, fields.finish()
}

// fieldReader reads length-delimited protobuf fields from a stream.
type fieldReader struct {
	r      *bufio.Reader
	offset uint64
	buffer []byte
}

// ReadByte counts what binary.ReadUvarint consumes.
func (f *fieldReader) ReadByte() (byte, error) {
	f.offset++
	return f.r.ReadByte()
}

// enterList skips to the first field of the list, and returns the list's size.
func (f *fieldReader) enterList() (uint64, error) {
	if _, err := f.value(uint64(len(protobufMagic))); err != nil {
		return 0, err
	}
	for {
		number, size, err := f.header()
		if err != nil || number == unknownRaw {
			return size, err
		}
		if _, err := f.value(size); err != nil {
			return 0, err
		}
	}
}

// finish reads what follows the list. An unread end would cost the connection on HTTP/1.
func (f *fieldReader) finish() error {
	for {
		if _, err := f.r.Peek(1); errors.Is(err, io.EOF) {
			return nil
		}
		if number, _, err := f.next(); err != nil {
			return err
		} else if number == unknownRaw {
			return errRepeatedItems
		}
	}
}

// next returns a field, whose data is valid until the next call.
func (f *fieldReader) next() (number uint64, data []byte, err error) {
	number, size, err := f.header()
	if err != nil {
		return 0, nil, err
	}
	data, err = f.value(size)
	return number, data, err
}

func (f *fieldReader) header() (number, size uint64, err error) {
	tag, err := binary.ReadUvarint(f)
	if err != nil {
		return 0, 0, err
	}
	if tag&7 != wireBytes || tag > math.MaxInt32 {
		return 0, 0, fmt.Errorf("protobuf field %d has the unexpected wire type %d", tag>>3, tag&7)
	}
	size, err = binary.ReadUvarint(f)
	return tag >> 3, size, err
}

func (f *fieldReader) value(size uint64) ([]byte, error) {
	if size > maxField {
		return nil, fmt.Errorf("a protobuf field claims %d bytes", size)
	}
	f.buffer = slices.Grow(f.buffer[:0], int(size))[:size]
	f.offset += size
	_, err := io.ReadFull(f.r, f.buffer)
	return f.buffer, err
}

func decodeJSONList(r *bufio.Reader, newObject func() object, emit func(object)) (meta metav1.ListMeta, err error) {
	d := kjson.NewDecoderCaseSensitivePreserveInts(r)
	if token, err := d.Token(); err != nil {
		return meta, err
	} else if token != json.Delim('{') {
		return meta, errors.New("the answer is no JSON object")
	}
	for hasItems := false; d.More(); {
		key, err := d.Token()
		if err != nil {
			return meta, err
		}
		switch key {
		case "metadata":
			err = d.Decode(&meta)
		case "items":
			if hasItems {
				return meta, errRepeatedItems
			}
			hasItems, err = true, decodeJSONItems(d, newObject, emit)
		default:
			err = d.Decode(new(json.RawMessage))
		}
		if err != nil {
			return meta, err
		}
	}
	if _, err := d.Token(); err != nil {
		return meta, err
	}
	if _, err := d.Token(); !errors.Is(err, io.EOF) {
		return meta, cmp.Or(err, errors.New("something follows the list"))
	}
	return meta, nil
}

func decodeJSONItems(d kjson.Decoder, newObject func() object, emit func(object)) error {
	if token, err := d.Token(); err != nil || token == nil {
		return err
	} else if token != json.Delim('[') {
		return errors.New("items is no JSON array")
	}
	for d.More() {
		o := newObject()
		if err := d.Decode(o); err != nil {
			return err
		}
		emit(o)
	}
	_, err := d.Token()
	return err
}
