package doctor

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/netip"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/sluice/sluice/test/lab"
)

// etcd changes a key through etcd's JSON gateway.
func etcd(t *testing.T, verb, key string, value []byte) {
	t.Helper()
	body, err := json.Marshal(map[string][]byte{"key": []byte(key), "value": value})
	must(t, err)
	response, err := http.Post(controlPlane.EtcdURL+"/v3/kv/"+verb, "application/json", strings.NewReader(string(body)))
	must(t, err)
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		t.Fatalf("etcd %s %s: %s", verb, key, response.Status)
	}
}

// awaitAPIServers waits for the API server's endpoint reconciler, which runs
// every ten seconds.
func awaitAPIServers(t *testing.T, want int) {
	t.Helper()
	must(t, lab.Eventually(t.Context(), 2*time.Minute, func() error {
		slice, err := controlPlane.Client.DiscoveryV1().EndpointSlices("default").
			Get(t.Context(), "kubernetes", metav1.GetOptions{})
		if err == nil && len(slice.Endpoints) != want {
			return fmt.Errorf("the kubernetes Service has %d endpoints, want %d", len(slice.Endpoints), want)
		}
		return err
	}))
}

// The fault is made where it arises, in etcd, and undone as the fix says.
func TestStaleMasterLeases(t *testing.T) {
	const refusing, silent = "192.0.2.1", "192.0.2.2"
	awaitAPIServers(t, 1)
	expect(t, examine(t, "apiserver-count"), Pass, "hosted cluster")
	createNode(t, "control", here, controlPlaneLabels...)
	createNode(t, "worker", refusing)
	expect(t, examine(t, "apiserver-count"), Pass, "1 endpoint for 1 control-plane node")
	expect(t, examine(t, "apiserver-reachable"), Pass)

	const drop = " INPUT -d " + silent + " -j DROP"
	change(t, "ip route add local 192.0.2.0/30 dev lo; iptables-nft -A"+drop,
		"ip route delete local 192.0.2.0/30 dev lo; iptables-nft -D"+drop)
	for _, address := range []string{refusing, silent} {
		lease := fmt.Appendf(nil, `{"apiVersion":"v1","kind":"Endpoints","subsets":[{"addresses":[{"ip":%q}]}]}`,
			address)
		etcd(t, "put", "/registry/masterleases/"+address, lease)
	}
	awaitAPIServers(t, 3)
	outcome := examine(t, "apiserver-reachable")
	expect(t, outcome, Fail, "2 of the kubernetes Service's 3 endpoints", "etcdctl del /registry/masterleases/ADDRESS")
	expectDetails(t, outcome, refusing+":6443: connect: connection refused", silent+":6443: i/o timeout")
	outcome = examine(t, "apiserver-count")
	expect(t, outcome, Warn, "3 endpoints for 1 control-plane node", "etcdctl del /registry/masterleases/ADDRESS")
	expectDetails(t, outcome, refusing+" is no control-plane node's address",
		silent+" is no control-plane node's address")

	for _, address := range []string{refusing, silent} {
		etcd(t, "deleterange", "/registry/masterleases/"+address, nil)
	}
	awaitAPIServers(t, 1)
	expect(t, examine(t, "apiserver-reachable"), Pass)
	expect(t, examine(t, "apiserver-count"), Pass)
}

func TestAPIServersOnlyCountEndpointsThatTakeTraffic(t *testing.T) {
	awaitAPIServers(t, 1)
	kubernetes := lab.Service("default", "kubernetes", corev1.ServiceTypeClusterIP, lab.TCP)
	createSlice(t, sliceOf(kubernetes, discoveryv1.EndpointConditions{Ready: new(false)}))
	expect(t, examine(t, "apiserver-reachable"), Pass, "(1)")

	// A real API server puts its endpoint back before a check could see it gone.
	none := func(e *exam) { e.apiServers = func() ([]netip.AddrPort, error) { return nil, nil } }
	expect(t, examine(t, "apiserver-reachable", none), Fail, "has no endpoints")
}
