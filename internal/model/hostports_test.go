package model_test

import (
	"fmt"
	"net/netip"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/sluice/sluice/internal/model"
	mt "github.com/sluice/sluice/internal/model/modeltest"
)

func TestHostPorts(t *testing.T) {
	service := func(name string, target intstr.IntOrString) func(*model.Update) {
		return func(u *model.Update) {
			u.SetService(mt.Service(name, "10.96.0.1", func(s *corev1.Service) { s.Spec.Ports[0].TargetPort = target }))
		}
	}
	endpoints := func(name string, list ...string) func(*model.Update) {
		return func(u *model.Update) { u.SetEndpointSlice(mt.Slice(name, list...)) }
	}
	inThePodsNetwork := mt.Node()
	inThePodsNetwork.Status.Addresses[0].Address = "10.244.0.9"
	const needed, free, same = "map[{tcp 8080}:true]", "map[{tcp 8080}:false]", "map[]"
	store, ports := model.NewStore(), model.NewHostPorts([]netip.Prefix{netip.MustParsePrefix("10.244.0.0/16")})
	for _, step := range []struct {
		name   string
		change func(*model.Update)
		want   string
	}{
		{"the Node", func(u *model.Update) { u.SetNode(mt.Node()) }, same},
		{"a number, and no pod yet", service("web", intstr.FromInt32(8080)), needed},
		{"pods with their own networks", endpoints("web", "10.244.1.2", "10.244.2.2"), free},
		{"a pod on another host", endpoints("web", "10.244.1.2", "192.0.2.2 on=there"), needed},
		{"a second Service", service("named", intstr.FromString("https")), same},
		{"with a pod here that is not ready", endpoints("named", "192.0.2.1 on=here unready"), same},
		{"the first loses its pod", endpoints("web", "10.244.1.2"), same},
		{"a name keeps its number without pods", endpoints("named"), same},
		{"but not without its Service", func(u *model.Update) { u.DeleteService(mt.Namespace, "named") }, free},
		{"a slice alone, in the other family", endpoints("foreign", "2001:db8::1"), needed},
		{"that slice goes", func(u *model.Update) { u.DeleteEndpointSlice(mt.Namespace, "foreign-v6") }, free},
		{"an address in the cluster's prefix", endpoints("web", "10.244.1.2", "10.244.0.9"), same},
		{"the cluster's prefix covers nodes too", func(u *model.Update) { u.SetNode(inThePodsNetwork) }, needed},
	} {
		u := &model.Update{}
		step.change(u)
		changes, _ := store.Apply(u)
		if got := fmt.Sprint(ports.Follow(store, changes)); got != step.want {
			t.Fatalf("%s: got %s, want %s", step.name, got, step.want)
		}
	}
}
