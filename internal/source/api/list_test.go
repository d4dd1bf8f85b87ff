package api

import (
	"bytes"
	"slices"
	"testing"
	"testing/iotest"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/rest"
)

// encodedLists returns the Services a and b in each format, as the API machinery encodes them.
func encodedLists() map[string][]byte {
	list := &corev1.ServiceList{ListMeta: metav1.ListMeta{ResourceVersion: "7"}, Items: []corev1.Service{
		{ObjectMeta: metav1.ObjectMeta{Name: "a"}}, {ObjectMeta: metav1.ObjectMeta{Name: "b"}},
	}}
	codecs := must(ClientConfig(&rest.Config{})).NegotiatedSerializer
	lists := map[string][]byte{}
	for _, mediaType := range []string{runtime.ContentTypeProtobuf, runtime.ContentTypeJSON} {
		info, _ := runtime.SerializerInfoForMediaType(codecs.SupportedMediaTypes(), mediaType)
		lists[mediaType] = must(runtime.Encode(codecs.EncoderForVersion(info.Serializer, corev1.SchemeGroupVersion), list))
	}
	return lists
}

func decodeNames(data []byte) (names []string, version string, err error) {
	meta, err := decodeList(iotest.OneByteReader(bytes.NewReader(data)), services().newObject, func(o object) { names = append(names, o.GetName()) })
	return names, meta.ResourceVersion, err
}

func TestAListIsWholeOrAnError(t *testing.T) {
	for mediaType, data := range encodedLists() {
		for size := range len(data) + 1 {
			names, version, err := decodeNames(data[:size])
			if whole := slices.Equal(names, []string{"a", "b"}) && version == "7"; err == nil && !whole || err != nil && size == len(data) {
				t.Errorf("%s, %d of %d bytes: %q at version %q, error %v", mediaType, size, len(data), names, version, err)
			}
		}
	}
}

func TestOtherAnswersAreNoEmptyList(t *testing.T) {
	for _, body := range []string{"{}", "[]", "null", "<html>Sign in</html>", `{"kind":"Status","metadata":{}}`,
		`{"metadata":{"resourceVersion":"1"},"items":7}`, "k8s\x00\x12\x00", "k8s\x00\x0a\xff\xff\xff\xff\x7f"} {
		if _, _, err := decodeNames([]byte(body)); err == nil {
			t.Errorf("%q passed for a list", body)
		}
	}
}

func FuzzDecodeList(f *testing.F) {
	for _, data := range encodedLists() {
		f.Add(data)
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		if _, version, err := decodeNames(data); err == nil && version == "" {
			t.Error("a list without a version")
		}
	})
}
