package api

import (
	"bytes"
	"encoding/json"
	"errors"
	"io"
	"os"
	"reflect"
	"slices"
	"testing"
	"testing/iotest"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/runtime/serializer/streaming"
	"k8s.io/apimachinery/pkg/watch"
	restwatch "k8s.io/client-go/rest/watch"

	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/source/kubeapi"
	"github.com/sluice/sluice/test/scale/dataset"
)

var (
	codecs     = kubeapi.Codecs()
	mediaTypes = []string{runtime.ContentTypeProtobuf, runtime.ContentTypeJSON}
)

func serializerFor(mediaType string) runtime.SerializerInfo {
	info, _ := runtime.SerializerInfoForMediaType(codecs.SupportedMediaTypes(), mediaType)
	return info
}

func encoderFor(mediaType string) runtime.Encoder {
	return codecs.EncoderForVersion(serializerFor(mediaType).Serializer,
		schema.GroupVersions{corev1.SchemeGroupVersion, discoveryv1.SchemeGroupVersion})
}

// encodeEvents returns a list's items as the body of a watch.
func encodeEvents(mediaType string, list runtime.Object) []byte {
	var body bytes.Buffer
	stream := serializerFor(mediaType).StreamSerializer
	encoder := restwatch.NewEncoder(streaming.NewEncoder(stream.NewFrameWriter(&body), stream.Serializer),
		encoderFor(mediaType))
	for _, item := range must(meta.ExtractList(list)) {
		must(0, encoder.Encode(&watch.Event{Type: watch.Added, Object: item}))
	}
	return body.Bytes()
}

func eventsOf(body []byte) watch.Decoder {
	return &eventDecoder{body: io.NopCloser(bytes.NewReader(body)), ended: func(error) {}}
}

// sample is a list with the kind that reads it.
type sample struct {
	kind
	list runtime.Object
}

// samples returns a cluster's objects as its controllers write them.
func samples(count, endpoints int) []sample {
	version := metav1.ListMeta{ResourceVersion: "7"}
	serviceList, sliceList := &corev1.ServiceList{ListMeta: version}, &discoveryv1.EndpointSliceList{ListMeta: version}
	for _, s := range dataset.Generate(dataset.Profile{Services: count, Endpoints: count * endpoints}).Services {
		serviceList.Items = append(serviceList.Items, *s.Object())
		sliceList.Items = append(sliceList.Items, *s.Slices[0].Object())
	}
	return []sample{{services(), serviceList}, {endpointSlices(new(Source).sawSlice), sliceList}}
}

// variedSamples adds the fields that the generated objects lack.
func variedSamples() []sample {
	all := samples(2, 3)
	service := &all[0].list.(*corev1.ServiceList).Items[1]
	service.Spec.Type = corev1.ServiceTypeLoadBalancer
	service.Spec.ExternalIPs = []string{"192.0.2.1"}
	service.Spec.SessionAffinity = corev1.ServiceAffinityClientIP
	service.Status.LoadBalancer.Ingress = []corev1.LoadBalancerIngress{{IP: "192.0.2.2"}}
	endpoints := all[1].list.(*discoveryv1.EndpointSliceList).Items[0].Endpoints
	endpoints[0].Conditions = discoveryv1.EndpointConditions{Ready: new(false), Terminating: new(true)}
	endpoints[0].Hints = &discoveryv1.EndpointHints{
		ForZones: []discoveryv1.ForZone{{Name: "a"}}, ForNodes: []discoveryv1.ForNode{{Name: "n"}},
	}
	endpoints[1] = discoveryv1.Endpoint{
		Addresses: []string{"10.1.0.1", "10.1.0.2"}, Hostname: new("h"),
		DeprecatedTopology: map[string]string{"a": "b"},
	}
	return all
}

// content is what comes of a list: all that the proxy goes by.
type content struct {
	update            model.Update
	version, nextPage string
}

func (k kind) decodeOurselves(data []byte) (c content, err error) {
	meta, err := decodeList(bytes.NewReader(data), k.newObject, func(o object) { k.set(&c.update, o) })
	c.version, c.nextPage = meta.ResourceVersion, meta.Continue
	return c, err
}

func (k kind) contentOf(list runtime.Object) (c content) {
	for _, item := range must(meta.ExtractList(list)) {
		k.set(&c.update, item.(object))
	}
	accessor := must(meta.ListAccessor(list))
	c.version, c.nextPage = accessor.GetResourceVersion(), accessor.GetContinue()
	return c
}

// decodeWithLibrary returns nil unless data is a list of the sample's kind.
func (s sample) decodeWithLibrary(data []byte) (list runtime.Object, mediaType string) {
	for _, mediaType := range mediaTypes {
		empty := reflect.New(reflect.TypeOf(s.list).Elem()).Interface().(runtime.Object)
		if list, _, err := serializerFor(mediaType).Serializer.Decode(data, nil, empty); err == nil && list == empty {
			return list, mediaType
		}
	}
	return nil, ""
}

func decodeNames(data []byte) (names []string, version string, err error) {
	meta, err := decodeList(iotest.OneByteReader(bytes.NewReader(data)), services().newObject, func(o object) {
		names = append(names, o.GetName())
	})
	return names, meta.ResourceVersion, err
}

func TestAListIsWholeOrAnError(t *testing.T) {
	list := &corev1.ServiceList{ListMeta: metav1.ListMeta{ResourceVersion: "7"}, Items: []corev1.Service{
		{ObjectMeta: metav1.ObjectMeta{Name: "a"}}, {ObjectMeta: metav1.ObjectMeta{Name: "b"}},
	}}
	for _, mediaType := range mediaTypes {
		data := must(runtime.Encode(encoderFor(mediaType), list))
		for size := range len(data) + 1 {
			names, version, err := decodeNames(data[:size])
			whole := slices.Equal(names, []string{"a", "b"}) && version == "7"
			if err == nil && !whole || err != nil && size == len(data) {
				t.Errorf("%s, %d of %d bytes: %q at version %q, error %v", mediaType, size, len(data), names, version,
					err)
			}
		}
	}
}

// Only io.EOF lets the Reflector resume, where any other error has every node list again.
func TestAWatchThatBreaksOffIsResumed(t *testing.T) {
	for _, mediaType := range mediaTypes {
		body := encodeEvents(mediaType, samples(2, 1)[0].list)
		for _, end := range []error{io.EOF, io.ErrUnexpectedEOF, os.ErrDeadlineExceeded} {
			for size := range len(body) + 1 {
				var told, err error
				cut := io.MultiReader(bytes.NewReader(body[:size]), iotest.ErrReader(end))
				decoder := &eventDecoder{body: io.NopCloser(cut), ended: func(err error) { told = err }}
				for err == nil {
					_, _, err = decoder.Decode()
				}
				if !errors.Is(err, io.EOF) || !errors.Is(told, end) {
					t.Fatalf("%s, %v after %d bytes: got %v, and was told %v", mediaType, end, size, err, told)
				}
			}
		}
	}
}

func TestOtherAnswersAreNoEmptyList(t *testing.T) {
	for _, body := range []string{"{}", "[]", "null", "<html>Sign in</html>", `{"kind":"Status","metadata":{}}`,
		`{"metadata":{"resourceVersion":"1"},"items":7}`, `{"metadata":{"resourceVersion":"1"},"items":[],"items":[]}`,
		`{"metadata":{"resourceVersion":"1"}}{}`,
		"k8s\x00\x12\x00", "k8s\x00\x0a\xff\xff\xff\xff\x7f"} {
		if _, _, err := decodeNames([]byte(body)); err == nil {
			t.Errorf("%q passed for a list", body)
		}
	}
}

// It fails if the model starts to read a field that the decoder leaves out.
func TestListsAndEventsLoseNothingThatTheModelReads(t *testing.T) {
	for _, s := range append(variedSamples(), samples(3, 70)...) {
		want := s.contentOf(s.list)
		for _, mediaType := range mediaTypes {
			got, err := s.decodeOurselves(must(runtime.Encode(encoderFor(mediaType), s.list)))
			if err != nil || !reflect.DeepEqual(got, want) {
				t.Errorf("the list of %s in %s differs from what was encoded: %v", s.resource, mediaType, err)
			}
			// The objects are used only after the last is decoded, as nothing may be shared.
			var objects []object
			decoder := eventsOf(encodeEvents(mediaType, s.list))
			for kind, o, err := decoder.Decode(); err == nil && kind == watch.Added; kind, o, err = decoder.Decode() {
				objects = append(objects, o.(object))
			}
			var update model.Update
			for _, o := range objects {
				s.set(&update, o)
			}
			if !reflect.DeepEqual(update, want.update) {
				t.Errorf("the events of %s in %s differ from what was encoded", s.resource, mediaType)
			}
		}
	}
}

// FuzzDecodeList takes the API machinery's decoding as the truth. Sluice may
// refuse an encoding that no server writes, and overlook damage in a field that
// it skips, but may never read a list as something else.
func FuzzDecodeList(f *testing.F) {
	all := variedSamples()
	for i, s := range all {
		for _, mediaType := range mediaTypes {
			f.Add(uint8(i), must(runtime.Encode(encoderFor(mediaType), s.list)))
		}
	}
	f.Fuzz(func(t *testing.T, which uint8, data []byte) {
		s := all[int(which)%len(all)]
		got, err := s.decodeOurselves(data)
		list, mediaType := s.decodeWithLibrary(data)
		if list == nil {
			if err == nil && !bytes.HasPrefix(data, []byte(protobufMagic)) && !json.Valid(data) {
				t.Error("it took broken JSON for a list")
			}
			return
		}
		if want := s.contentOf(list); err == nil && !reflect.DeepEqual(got, want) {
			t.Errorf("got %+v, but the library reads %+v", got, want)
		}
		// Whatever the library writes must be read.
		data, err = runtime.Encode(encoderFor(mediaType), list)
		if err != nil {
			return
		}
		list, _ = s.decodeWithLibrary(data)
		if list != nil {
			want := s.contentOf(list)
			got, err := s.decodeOurselves(data)
			if (err == nil) != (want.version != "") || err == nil && !reflect.DeepEqual(got, want) {
				t.Errorf("encoded again: got %+v and %v, but the library reads %+v", got, err, want)
			}
		}
	})
}
