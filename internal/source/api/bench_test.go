package api

import (
	"bytes"
	"context"
	"io"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/rest"

	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/test/lab"
	"github.com/sluice/sluice/test/scale/dataset"
)

// BenchmarkDecode turns the protobuf of 10,000 Services of 15 endpoints into the
// model, without a server: as lists, beside the library.
func BenchmarkDecode(b *testing.B) {
	const mediaType = runtime.ContentTypeProtobuf
	for _, s := range samples(10000, 15) {
		list := must(runtime.Encode(encoderFor(mediaType), s.list))
		run := func(name string, decode func()) {
			b.Run(s.resource+"/"+name, func(b *testing.B) {
				b.ReportAllocs()
				start := cpuTime()
				for b.Loop() {
					decode()
				}
				b.ReportMetric((cpuTime()-start).Seconds()*1000/float64(b.N), "cpu-ms/op")
			})
		}
		run("list/sluice", func() { must(s.decodeOurselves(list)) })
		run("list/library", func() {
			decoded, _ := s.decodeWithLibrary(must(io.ReadAll(bytes.NewReader(list))))
			s.contentOf(decoded)
		})
	}
}

// cpuTime includes the garbage collector's.
func cpuTime() time.Duration {
	var usage unix.Rusage
	must(0, unix.Getrusage(unix.RUSAGE_SELF, &usage))
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}

// BenchmarkFirstLists times a start against a real API server with 10,000
// Services of 15 endpoints.
func BenchmarkFirstLists(b *testing.B) {
	cluster := dataset.Generate(dataset.Profile{Services: 10000, Endpoints: 150000})
	cp := must(lab.StartControlPlane(b.Context(), lab.ControlPlaneOptions{
		Preload: func(etcdURL string) error { return cluster.Load(b.Context(), etcdURL) },
	}))
	b.Cleanup(cp.Close)
	for name, contentType := range map[string]string{
		"protobuf": runtime.ContentTypeProtobuf, "json": runtime.ContentTypeJSON,
	} {
		config := rest.CopyConfig(cp.Config)
		config.ContentType = contentType
		b.Run(name, func(b *testing.B) {
			b.ReportAllocs()
			for b.Loop() {
				ctx, stop := context.WithCancel(b.Context())
				var lists sync.WaitGroup
				lists.Add(3)
				go func() { lists.Wait(); stop() }()
				must(New(config, dataset.LocalNode, func(*model.Update) { lists.Done() })).Run(ctx)
			}
		})
	}
	// A streaming list sends each object as a watch event. So does a watch from
	// version 0, which needs no recent etcd.
	b.Run("watch-events", func(b *testing.B) {
		b.ReportAllocs()
		for b.Loop() {
			var wg sync.WaitGroup
			for _, f := range must(New(cp.Config, dataset.LocalNode, nil)).feeds[:2] {
				wg.Go(func() {
					w := must(f.WatchWithContext(b.Context(), metav1.ListOptions{ResourceVersion: "0"}))
					defer w.Stop()
					update := &model.Update{}
					for range cluster.All() {
						f.set(update, (<-w.ResultChan()).Object.(object))
					}
				})
			}
			wg.Wait()
		}
	})
}
