package lab

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"sync/atomic"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"
	"k8s.io/client-go/util/cert"
	"k8s.io/client-go/util/keyutil"
)

const startLimit = 5 * time.Minute

// ControlPlaneOptions adjusts a control plane; the zero value will do.
type ControlPlaneOptions struct {
	// EtcdDir keeps etcd's data, and outlives Close. By default it is temporary.
	EtcdDir string
	// EtcdFlags and APIServerFlags follow the defaults.
	EtcdFlags, APIServerFlags []string
	// Env has additional NAME=value pairs for both.
	Env []string
	// Preload, if set, runs once etcd is up and before the API server starts.
	Preload func(etcdURL string) error
}

// Thrifty is for small clusters under many requests: it spends memory, and
// leaves out what no proxy can notice, to save CPU.
var Thrifty = ControlPlaneOptions{
	Env: []string{"GOGC=500", "GOMEMLIMIT=1500MiB"},
	APIServerFlags: []string{
		"--disable-admission-plugins=ResourceQuota,LimitRanger,PodSecurity,ServiceAccount", "--profiling=false",
	},
}

// ControlPlane is a real etcd and kube-apiserver with RBAC, at APIAddress. No
// controllers run: nothing but its clients writes EndpointSlices or collects garbage.
type ControlPlane struct {
	// Client and Config are an administrator's, with no rate limit.
	Client kubernetes.Interface
	Config *rest.Config
	// ProxyKubeconfig is a file for the user system:kube-proxy, and
	// AdminKubeconfig one for an administrator.
	ProxyKubeconfig, AdminKubeconfig string
	Etcd, APIServer                  *Process
	// EtcdURL is etcd's client address, in the program's own namespace.
	EtcdURL string

	options    ControlPlaneOptions
	ns         *Namespace
	dir        string
	port       int
	proxyToken string
}

// StartControlPlane returns once the API server is ready.
func StartControlPlane(ctx context.Context, options ControlPlaneOptions) (*ControlPlane, error) {
	ns, err := home()
	if err != nil {
		return nil, err
	}
	dir, err := os.MkdirTemp("", "lab-control-plane")
	if err != nil {
		return nil, err
	}
	cp := &ControlPlane{options: options, ns: ns, dir: dir, proxyToken: rand.Text()}
	if err := cp.start(ctx); err != nil {
		cp.Close()
		return nil, err
	}
	return cp, nil
}

var controlPlanes atomic.Int32

func (cp *ControlPlane) start(ctx context.Context) error {
	if credentials := os.Getenv(OuterControlPlaneEnv); credentials != "" {
		return cp.attach(ctx, credentials)
	}
	cp.port = 6443 + 10*int(controlPlanes.Add(1)-1)
	if err := cp.writeCredentials(); err != nil {
		return err
	}
	if err := cp.startEtcd(ctx); err != nil {
		return err
	}
	if cp.options.Preload != nil {
		if err := cp.options.Preload(cp.EtcdURL); err != nil {
			return err
		}
	}
	return cp.StartAPIServer(ctx)
}

// Close ends both processes and removes their files.
func (cp *ControlPlane) Close() {
	for _, process := range []*Process{cp.APIServer, cp.Etcd} {
		if process != nil {
			process.Kill()
		}
	}
	_ = os.RemoveAll(cp.dir) // It is a temporary folder.
}

func (cp *ControlPlane) path(name string) string { return filepath.Join(cp.dir, name) }

func (cp *ControlPlane) writeCredentials() error {
	certificate, key, err := cert.GenerateSelfSignedCertKey(APIAddress.String(), []net.IP{{10, 96, 0, 1}}, nil)
	if err != nil {
		return err
	}
	signingKey, err := keyutil.MakeEllipticPrivateKeyPEM()
	if err != nil {
		return err
	}
	cp.Config = &rest.Config{
		Host:            fmt.Sprintf("https://%s:%d", APIAddress, cp.port),
		BearerToken:     rand.Text(),
		TLSClientConfig: rest.TLSClientConfig{CAData: certificate},
		QPS:             -1,
		WarningHandler:  rest.NoWarnings{},
		Proxy:           http.ProxyURL(nil),
	}
	cp.Client, err = kubernetes.NewForConfig(cp.Config)
	if err != nil {
		return err
	}
	cp.ProxyKubeconfig, cp.AdminKubeconfig = cp.path("proxy.kubeconfig"), cp.path("admin.kubeconfig")
	tokens := fmt.Sprintf("%s,admin,1,system:masters\n%s,system:kube-proxy,2\n", cp.Config.BearerToken, cp.proxyToken)
	return errors.Join(
		os.WriteFile(cp.path("tls.crt"), certificate, 0o600),
		os.WriteFile(cp.path("tls.key"), key, 0o600),
		os.WriteFile(cp.path("signing.key"), signingKey, 0o600),
		os.WriteFile(cp.path("tokens.csv"), []byte(tokens), 0o600),
		cp.writeKubeconfig(cp.ProxyKubeconfig, cp.Config.Host, cp.proxyToken),
		cp.writeKubeconfig(cp.AdminKubeconfig, cp.Config.Host, cp.Config.BearerToken),
	)
}

func (cp *ControlPlane) writeKubeconfig(path, server, token string) error {
	return clientcmd.WriteToFile(clientcmdapi.Config{
		Clusters: map[string]*clientcmdapi.Cluster{"lab": {Server: server,
			CertificateAuthorityData: cp.Config.CAData}},
		AuthInfos:      map[string]*clientcmdapi.AuthInfo{"lab": {Token: token}},
		Contexts:       map[string]*clientcmdapi.Context{"lab": {Cluster: "lab", AuthInfo: "lab"}},
		CurrentContext: "lab",
	}, path)
}

func (cp *ControlPlane) run(name string, args []string) (*Process, error) {
	binary, err := FindBinary(name)
	if err != nil {
		return nil, err
	}
	cmd := exec.Command(binary, args...)
	cmd.Env = append(os.Environ(), cp.options.Env...)
	return cp.ns.Start(cmd, cp.dir)
}

func (cp *ControlPlane) startEtcd(ctx context.Context) (err error) {
	cp.EtcdURL = fmt.Sprint("http://127.0.0.1:", cp.port+1)
	cp.Etcd, err = cp.run("etcd", append([]string{
		"--data-dir=" + cmp.Or(cp.options.EtcdDir, cp.path("etcd")),
		"--listen-client-urls=" + cp.EtcdURL, "--advertise-client-urls=" + cp.EtcdURL,
		fmt.Sprint("--listen-peer-urls=http://127.0.0.1:", cp.port+2),
		"--unsafe-no-fsync",
	}, cp.options.EtcdFlags...))
	if err != nil {
		return err
	}
	return cp.Etcd.await(ctx, startLimit, func() error {
		return cp.ns.ExpectStatus(cp.EtcdURL+"/health", http.StatusOK)
	})
}

// StartAPIServer starts the API server again after APIServer.Kill or Stop, on
// the same address and data, and waits until it is ready.
func (cp *ControlPlane) StartAPIServer(ctx context.Context) (err error) {
	cp.APIServer, err = cp.run("kube-apiserver", append([]string{
		"--etcd-servers=" + cp.EtcdURL,
		"--bind-address=" + APIAddress.String(), "--advertise-address=" + APIAddress.String(),
		fmt.Sprint("--secure-port=", cp.port),
		"--tls-cert-file=" + cp.path("tls.crt"), "--tls-private-key-file=" + cp.path("tls.key"),
		"--token-auth-file=" + cp.path("tokens.csv"), "--authorization-mode=RBAC",
		"--service-account-issuer=https://kubernetes.default.svc",
		"--service-account-key-file=" + cp.path("signing.key"),
		"--service-account-signing-key-file=" + cp.path("signing.key"),
		"--service-cluster-ip-range=" + ServiceCIDR,
		"--enable-priority-and-fairness=false",
	}, cp.options.APIServerFlags...))
	if err != nil {
		return err
	}
	return cp.APIServer.await(ctx, startLimit, func() error {
		if err := cp.Client.Discovery().RESTClient().Get().AbsPath("/readyz").Do(ctx).Error(); err != nil {
			return err
		}
		// Only after /readyz does the server write the Service "kubernetes", which
		// shows that cluster IPs can be allocated, and last its endpoint. From then
		// on, every change to a Service or a slice is a client's.
		slice, err := cp.Client.DiscoveryV1().EndpointSlices(metav1.NamespaceDefault).
			Get(ctx, "kubernetes", metav1.GetOptions{})
		if err == nil && len(slice.Endpoints) == 0 {
			return errors.New("it has not listed itself as an endpoint")
		}
		return err
	})
}
