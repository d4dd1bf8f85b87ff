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

func decodeJSONList(r *bufio.Reader, newObject func() object, emit func(object)) (metav1.ListMeta, error) {
	var list struct {
		metav1.ListMeta `json:"metadata"`
		Items           []json.RawMessage `json:"items"`
	}
	body, err := io.ReadAll(r)
	if err != nil {
		return list.ListMeta, err
	}
	repeated, err := kjson.UnmarshalStrict(body, &list, kjson.DisallowDuplicateFields)
	if err := cmp.Or(err, errors.Join(repeated...)); err != nil {
		return list.ListMeta, err
	}
	for _, item := range list.Items {
		o := newObject()
		if err := kjson.UnmarshalCaseSensitivePreserveInts(item, o); err != nil {
			return list.ListMeta, err
		}
		emit(o)
	}
	return list.ListMeta, nil
}
