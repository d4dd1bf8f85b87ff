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
)

var errRepeatedItems = errors.New("the answer has two lists of items")

// decodeList hands each item of a protobuf or JSON list to emit, and decodes only
// one at a time. A list that is cut short is an error, since the missing items would
// count as deleted. An item is valid only during the call. The library would hold
// every object: see BenchmarkDecode.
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

// decodeProtobufList reads to the end of the body: an unread rest would cost the connection on HTTP/1.
func decodeProtobufList(r *bufio.Reader, newObject func() object, emit func(object)) (meta metav1.ListMeta, err error) {
	var lean leanDecoder
	var data bytes.Buffer
	inList := func(number uint64, value io.Reader) error {
		data.Reset()
		_, err := data.ReadFrom(value)
		switch {
		case err == nil && number == listMetadata:
			err = meta.Unmarshal(data.Bytes())
		case err == nil && number == listItems:
			o := newObject()
			err = lean.decode(data.Bytes(), o)
			if err == nil {
				emit(o)
			}
		}
		return err
	}
	_, _ = r.Discard(len(protobufMagic)) // It has been peeked at.
	hasList := false
	err = eachField(r, func(number uint64, value io.Reader) error {
		if number != unknownRaw {
			return nil
		} else if hasList {
			return errRepeatedItems
		}
		hasList = true
		return eachField(bufio.NewReader(value), inList)
	})
	return meta, err
}

// eachField visits the fields of a protobuf message as they arrive. All must be length-delimited.
func eachField(r *bufio.Reader, visit func(number uint64, value io.Reader) error) error {
	for {
		tag, err := binary.ReadUvarint(r)
		if errors.Is(err, io.EOF) {
			return nil
		}
		size, sizeErr := binary.ReadUvarint(r)
		if err := cmp.Or(err, sizeErr); err != nil {
			return err
		} else if tag&7 != wireBytes || tag > math.MaxInt32 {
			return fmt.Errorf("protobuf field %d has the unexpected wire type %d", tag>>3, tag&7)
		}
		value := &io.LimitedReader{R: r, N: int64(size)}
		err = visit(tag>>3, value)
		if err == nil {
			_, err = io.Copy(io.Discard, value)
		}
		if err != nil || value.N != 0 {
			return cmp.Or(err, io.ErrUnexpectedEOF)
		}
	}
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
