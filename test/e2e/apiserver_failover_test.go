package e2e

import (
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/client-go/util/cert"

	"github.com/sluice/sluice/pkg/report"
	"github.com/sluice/sluice/test/lab"
)

// twoServers is a control plane of its own, with a node for each backend. Their kubeconfig
// names the API server "own", and the other one is an endpoint of default/kubernetes.
type twoServers struct {
	*world // only for its helpers
	cp     *lab.ControlPlane
	nodes  []*lab.Node

	own                    *lab.Process
	ownAddress, endpoint   netip.AddrPort
	kubeconfig             string
	impostors              []*impostor
	servicesCreated, asked atomic.Int32
}

// An impostor is an endpoint of default/kubernetes that has the wrong certificate.
type impostor struct{ greeted atomic.Int32 }

func newTwoServers(t *testing.T) *twoServers {
	s := &twoServers{world: &world{T: t, proxies: map[*lab.Node]*lab.Proxy{}}}
	s.kubeconfig = filepath.Join(t.TempDir(), "kubeconfig")
	var err error
	s.binary, err = sluiceBinary()
	s.must(err)
	s.cp, err = lab.StartControlPlane(t.Context(), lab.Thrifty)
	s.must(err)
	t.Cleanup(s.cp.Close)
	s.endpoint = netip.MustParseAddrPort(strings.TrimPrefix(s.cp.Config.Host, "https://"))
	s.own, s.ownAddress, err = s.cp.StartSecondAPIServer(t.Context())
	s.must(err)
	t.Cleanup(s.own.Kill)

	cluster, err := lab.NewCluster("one", "two", "three")
	s.must(err)
	t.Cleanup(cluster.Close)
	s.nodes = cluster.Nodes
	for _, node := range s.nodes {
		_, err := s.cp.Client.CoreV1().Nodes().Create(t.Context(), node.Object(), metav1.CreateOptions{})
		s.must(err)
	}

	s.addImpostor(lab.APIAddress.String()) // the right name from an unknown CA
	otherName := s.addImpostor("other.sluice.test")
	config, err := clientcmd.LoadFromFile(s.cp.ProxyKubeconfig)
	s.must(err)
	for _, c := range config.Clusters {
		c.Server = fmt.Sprint("https://", s.ownAddress)
		c.CertificateAuthorityData = slices.Concat(c.CertificateAuthorityData, otherName)
	}
	s.must(clientcmd.WriteToFile(*config, s.kubeconfig))
	return s
}

// addImpostor returns the new server's certificate, with that of its CA.
func (s *twoServers) addImpostor(name string) []byte {
	certificate, key, err := cert.GenerateSelfSignedCertKey(name, nil, nil)
	s.must(err)
	pair, err := tls.X509KeyPair(certificate, key)
	s.must(err)
	i := &impostor{}
	s.impostors = append(s.impostors, i)
	server := &http.Server{
		ReadHeaderTimeout: patience, ErrorLog: log.New(io.Discard, "", 0),
		Handler: http.HandlerFunc(func(http.ResponseWriter, *http.Request) { s.asked.Add(1) }),
		TLSConfig: &tls.Config{GetCertificate: func(*tls.ClientHelloInfo) (*tls.Certificate, error) {
			i.greeted.Add(1)
			return &pair, nil
		}},
	}
	listener, err := net.Listen("tcp", lab.APIAddress.String()+":0")
	s.must(err)
	go func() { _ = server.ServeTLS(listener, "", "") }() // It ends with Close.
	s.Cleanup(func() { _ = server.Close() })

	port := int32(listener.Addr().(*net.TCPAddr).Port)
	_, err = s.cp.Client.DiscoveryV1().EndpointSlices("default").Create(s.Context(), &discoveryv1.EndpointSlice{
		ObjectMeta: metav1.ObjectMeta{
			GenerateName: "impostor-", Labels: map[string]string{discoveryv1.LabelServiceName: "kubernetes"},
		},
		AddressType: discoveryv1.AddressTypeIPv4,
		Ports:       []discoveryv1.EndpointPort{{Name: new("https"), Port: &port}},
		Endpoints:   []discoveryv1.Endpoint{{Addresses: []string{lab.APIAddress.String()}}},
	}, metav1.CreateOptions{})
	s.must(err)
	return certificate
}

func (s *twoServers) restart(env ...string) {
	for i, node := range s.nodes {
		s.launch(node, lab.ProxyOptions{
			Binary: s.binary, Backend: lab.Backends[i], Kubeconfig: s.kubeconfig,
			Env: slices.Concat(quickPings, []string{"KUBERNETES_SERVICE_HOST="}, env),
		})
	}
}

// silence has the nodes lose the packets from these servers, and no others.
func (s *twoServers) silence(servers ...netip.AddrPort) {
	script := "add table ip test; delete table ip test; add table ip test; " +
		"add chain ip test in { type filter hook prerouting priority -400; }"
	for _, server := range servers {
		script += fmt.Sprintf("; add rule ip test in tcp sport %d drop", server.Port())
	}
	for _, node := range s.nodes {
		_, err := node.Run("nft", script)
		s.must(err)
	}
}

// follows makes a change, and waits until every node has it, by way of that server.
func (s *twoServers) follows(when, via string) {
	s.Helper()
	began := time.Now()
	name := fmt.Sprint("web", s.servicesCreated.Add(1))
	_, err := s.cp.Client.CoreV1().Services("default").
		Create(s.Context(), lab.Service("default", name, corev1.ServiceTypeClusterIP, lab.TCP), metav1.CreateOptions{})
	s.must(err)
	for _, node := range s.nodes {
		s.eventually(func() error {
			var status report.Status
			out, _ := node.Run(s.binary, "status", "-o", "json") // Its exit status is about health.
			if err := json.Unmarshal([]byte(out), &status); err != nil {
				return err
			}
			if source := status.Source; source.Via != via || source.Error != "" {
				return fmt.Errorf("%s, the source of %s is %+v, want it via %q", when, node.Name, source, via)
			}
			if out, err := node.Run(s.binary, "explain", "default/"+name); !strings.Contains(out, "10.") {
				return errors.Join(fmt.Errorf("%s, %s does not know %s", when, node.Name, name), err)
			}
			return node.ExpectStatus(lab.HealthURL+"/readyz", http.StatusOK)
		})
	}
	s.Logf("%s: %v", when, time.Since(began).Round(100*time.Millisecond))
}

func TestSluiceFailsOverToAnotherAPIServer(t *testing.T) {
	t.Parallel()
	s := newTwoServers(t)
	other := s.endpoint.String()
	s.restart()
	s.follows("at the start", "")

	s.own.Signal(syscall.SIGSTOP)
	s.follows("with its server frozen", other)
	s.restart()
	s.follows("after a restart", other)
	s.own.Signal(syscall.SIGCONT)
	s.follows("with its server back", "")

	s.own.Kill()
	s.follows("with its server dead", other)

	s.silence(s.ownAddress)
	for _, node := range s.nodes {
		s.must(s.proxies[node].Stop())
		s.must(os.Remove(filepath.Join(node.Dir, "admin.sock.apiservers")))
	}
	s.restart("KUBERNETES_SERVICE_HOST=10.96.0.1", "KUBERNETES_SERVICE_PORT=443")
	s.follows("in a new container, with its server silent", other)

	s.silence(s.ownAddress, s.endpoint)
	for _, i := range s.impostors {
		i.greeted.Store(0)
	}
	s.eventually(func() error {
		if slices.ContainsFunc(s.impostors, func(i *impostor) bool { return i.greeted.Load() == 0 }) {
			return errors.New("an impostor has not been tried")
		}
		return nil
	})
	s.silence()
	s.follows("after only impostors answered", other)
	if asked := s.asked.Load(); asked != 0 {
		t.Errorf("the impostors got %d requests", asked)
	}
}
