package model_test

import (
	"fmt"
	"net/netip"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/sluice/sluice/internal/model"
	mt "github.com/sluice/sluice/internal/model/modeltest"
)

func TestANewAPIServerIsSpared(t *testing.T) {
	squatter := mt.Service("squatter", "10.96.0.1", func(s *corev1.Service) {
		s.Spec.ExternalIPs = []string{"192.0.2.5"}
	})
	store, list := model.NewStore(), mt.List([]*corev1.Service{squatter, mt.Service("other", "10.96.0.2")})
	list.SetServiceCIDR("wide", []string{"192.0.2.0/29", "10.96.0.0/12"})
	store.Apply(list)

	var u model.Update
	u.SetAPIServers([]netip.AddrPort{netip.MustParseAddrPort("192.0.2.5:80")})
	changes, nodeChanged := store.Apply(&u)
	if len(changes) != 1 || !nodeChanged || len(store.Entry(changes[0].Service).Resolve(here, nil).APIServers) != 1 {
		t.Errorf("got the changes %v, and %t for the node; want one that spares the server", changes, nodeChanged)
	}
	got, want := fmt.Sprint(store.ServiceCIDRs()), "[192.0.2.0/30 192.0.2.4/32 192.0.2.6/31 10.96.0.0/12]"
	if got != want {
		t.Errorf("the ServiceCIDRs are %s, want %s", got, want)
	}
}
