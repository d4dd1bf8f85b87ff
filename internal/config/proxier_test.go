package config

import (
	"net/netip"
	"reflect"
	"testing"
	"time"

	"github.com/sluice/sluice/internal/effects/probe"
	"github.com/sluice/sluice/pkg/iptrestore"
	"github.com/sluice/sluice/pkg/nodeport"
	"github.com/sluice/sluice/pkg/proxier"
	"github.com/sluice/sluice/pkg/serving"
)

func TestProxierSettings(t *testing.T) {
	got := mustLoad(t, "--hostname-override=N1", "--iptables-backend=legacy",
		"--probe-services=a/b,default/kubernetes", configFlag(t, header+`
bindAddress: 010.0.0.1
clusterCIDR: 10.244.1.7/16, FD00::/48
nodePortAddresses: [primary, 192.168.001.1/24]
featureGates: {AllowServiceExternalIPs: false}
detectLocalMode: BridgeInterface
detectLocal: {bridgeInterface: cbr0, interfaceNamePrefix: veth}
iptables: {masqueradeAll: true, minSyncPeriod: 2s}
`)).Proxier()
	want := proxier.Config{
		Options: serving.Options{
			NodeName: "n1", BindAddress: netip.MustParseAddr("10.0.0.1"), Scheduler: "random",
			DetectLocalMode: "BridgeInterface", PodBridgeInterface: "cbr0", PodInterfaceNamePrefix: "veth",
			ClusterCIDRs: []netip.Prefix{
				netip.MustParsePrefix("10.244.0.0/16"), netip.MustParsePrefix("fd00::/48"),
			},
			NodePortAddresses: []string{"primary", "192.168.1.0/24"},
			MasqueradeAll:     true, MasqueradeBit: 14, LocalhostNodePorts: true, IgnoreExternalIPs: true,
		},
		Backend: iptrestore.Legacy, SyncPeriod: 30 * time.Second, MinSyncPeriod: 2 * time.Second,
		NodePortHold: nodeport.AcceptClose, ProbeServices: []string{"default/kubernetes", "a/b"},
		ProbeInterval: probe.DefaultInterval, ProbeLimit: probe.DefaultLimit,
		WaitForOtherProxy: true, MetricsAddress: "127.0.0.1:10249", RetireLeftovers: true,
		IPVSDrainLimit: 24 * time.Hour, Failover: true,
	}
	if !reflect.DeepEqual(got, want) {
		t.Errorf("\n got %+v\nwant %+v", got, want)
	}
}

func TestProxierDefaults(t *testing.T) {
	got := mustLoad(t, "--probe-endpoints=false", "--probe-services=a/b",
		configFlag(t, header+"iptables: {minSyncPeriod: 0s}")).Proxier()
	if got.MinSyncPeriod != 0 || got.Backend != "" || got.IgnoreExternalIPs || len(got.ProbeServices) > 0 {
		t.Errorf("%+v: want pacing by cost, a detected backend, externalIPs and no probes", got)
	}
}
