package ipvs

import (
	"maps"
	"net/netip"
	"os/exec"
	"reflect"
	"strings"
	"testing"

	"github.com/sluice/sluice/internal/host/nstest"
	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/plan"
	"github.com/sluice/sluice/pkg/ipfamily"
)

func TestMain(m *testing.M) { nstest.Main(m) }

func TestKubeProxysSetsAreRead(t *testing.T) {
	restore := exec.Command("ipset", "restore")
	restore.Stdin = strings.NewReader(`create KUBE-NODE-PORT-UDP bitmap:port range 0-65535
add KUBE-NODE-PORT-UDP 30053
create KUBE-LOAD-BALANCER hash:ip,port
add KUBE-LOAD-BALANCER 203.0.113.1,tcp:443
create KUBE-LOAD-BALANCER-FW hash:ip,port
add KUBE-LOAD-BALANCER-FW 203.0.113.1,tcp:443
create KUBE-LOAD-BALANCER-SOURCE-CIDR hash:ip,port,net
add KUBE-LOAD-BALANCER-SOURCE-CIDR 203.0.113.1,tcp:443,192.0.2.0/24
create KUBE-LOAD-BALANCER-SOURCE-IP hash:ip,port,ip
add KUBE-LOAD-BALANCER-SOURCE-IP 203.0.113.1,tcp:443,203.0.113.1
`)
	if out, err := restore.CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, out)
	}
	t.Cleanup(func() {
		if err := destroySets(); err != nil {
			t.Error(err)
		}
	})
	balancer := plan.Frontend{Addr: netip.MustParseAddr("203.0.113.1"), Port: 443, Protocol: model.TCP}
	nodePort := plan.Frontend{Port: 30053, Protocol: model.UDP}
	listed, err := listedFrontends(ipfamily.IPv4)
	if err != nil || !maps.Equal(listed, map[plan.Frontend]bool{balancer: true, nodePort: true}) {
		t.Errorf("got the frontends %v, %v", listed, err)
	}
	want := []netip.Prefix{netip.MustParsePrefix("192.0.2.0/24"), netip.MustParsePrefix("203.0.113.1/32")}
	allowed, err := AllowedSources(ipfamily.IPv4)
	if err != nil || !reflect.DeepEqual(allowed, map[plan.Frontend][]netip.Prefix{balancer: want}) {
		t.Errorf("got the sources %v, %v", allowed, err)
	}
}
