package api

import (
	"bufio"
	"errors"
	"fmt"
	"io"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer/streaming"
	"k8s.io/apimachinery/pkg/watch"
	restwatch "k8s.io/client-go/rest/watch"

	"github.com/sluice/sluice/internal/source/kubeapi"
)

// errGarbled marks an event that arrived whole, and cannot be read.
var errGarbled = errors.New("an unreadable watch event")

// eventDecoder reads the body of a watch with client-go's decoder. It takes the place
// of the REST client's watch, which turns a time-out into an empty watch without an error.
type eventDecoder struct {
	body io.ReadCloser
	// ended is told why the stream ended.
	ended func(error)

	events  watch.Decoder
	readErr error
}

// Read notes why the body has ended.
func (d *eventDecoder) Read(p []byte) (n int, err error) {
	if d.readErr == nil {
		n, d.readErr = d.body.Read(p)
	}
	return n, d.readErr
}

// Decode returns the next event. A stream that breaks off ends with io.EOF, on
// which the Reflector resumes the watch; any other error makes it list again.
func (d *eventDecoder) Decode() (watch.EventType, runtime.Object, error) {
	if d.events == nil {
		d.events = decoderFor(bufio.NewReader(d))
	}
	kind, object, err := d.events.Decode()
	if err == nil {
		return kind, object, nil
	}
	if d.readErr != nil && (errors.Is(err, d.readErr) || errors.Is(err, io.ErrUnexpectedEOF)) {
		d.ended(d.readErr)
		return "", nil, io.EOF
	}
	err = fmt.Errorf("%w: %w", errGarbled, err)
	d.ended(err)
	return "", nil, err
}

// decoderFor goes by the first byte: protobuf starts with a 32-bit length below 16 MiB.
func decoderFor(body *bufio.Reader) watch.Decoder {
	mediaType := runtime.ContentTypeJSON
	if start, err := body.Peek(1); err == nil && start[0] == 0 {
		mediaType = runtime.ContentTypeProtobuf
	}
	info, _ := runtime.SerializerInfoForMediaType(kubeapi.Codecs().SupportedMediaTypes(), mediaType)
	frames := info.StreamSerializer.NewFrameReader(io.NopCloser(body))
	return restwatch.NewDecoder(streaming.NewDecoder(frames, info.StreamSerializer.Serializer), info.Serializer)
}

// Close ends a Decode that is waiting.
func (d *eventDecoder) Close() { _ = d.body.Close() }
