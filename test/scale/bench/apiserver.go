package bench

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/util/retry"

	"github.com/sluice/sluice/test/lab"
	"github.com/sluice/sluice/test/scale/dataset"
)

// auditPolicy logs one line for each request of the proxy, as it arrives.
const auditPolicy = `apiVersion: audit.k8s.io/v1
kind: Policy
omitStages: [ResponseStarted, ResponseComplete, Panic]
rules:
- level: Metadata
  users: [system:kube-proxy]
`

// apiServer is a control plane that holds a profile, and remembers what was changed since.
type apiServer struct {
	*lab.ControlPlane
	client kubernetes.Interface
	dir    string

	original map[*dataset.Slice][]netip.Addr
	created  []*dataset.Service
}

func startAPI(ctx context.Context, loadedEtcd string) (*apiServer, error) {
	dir, err := os.MkdirTemp("", "sluice-scale")
	if err != nil {
		return nil, err
	}
	a := &apiServer{dir: dir, original: map[*dataset.Slice][]netip.Addr{}}
	if err := a.start(ctx, loadedEtcd); err != nil {
		a.close()
		return nil, err
	}
	return a, nil
}

func (a *apiServer) start(ctx context.Context, loadedEtcd string) error {
	etcdDir, policy := filepath.Join(a.dir, "etcd"), filepath.Join(a.dir, "policy.yaml")
	err := errors.Join(os.Mkdir(etcdDir, 0o700), os.CopyFS(etcdDir, os.DirFS(loadedEtcd)),
		os.WriteFile(policy, []byte(auditPolicy), 0o600))
	if err != nil {
		return err
	}
	progress, err := progressFlag(ctx)
	if err != nil {
		return err
	}
	a.ControlPlane, err = lab.StartControlPlane(ctx, lab.ControlPlaneOptions{
		EtcdDir:        etcdDir,
		EtcdFlags:      []string{progress},
		APIServerFlags: []string{"--audit-policy-file=" + policy, "--audit-log-path=" + a.auditLog()},
	})
	if err != nil {
		return err
	}
	config := rest.CopyConfig(a.Config)
	config.ContentType = runtime.ContentTypeProtobuf // As the controllers do.
	a.client, err = kubernetes.NewForConfig(config)
	if err != nil {
		return err
	}
	return a.awaitCaches(ctx)
}

// progressFlag sets etcd up as kubeadm does. Without it, idle watches get no bookmarks.
func progressFlag(ctx context.Context) (string, error) {
	const flag = "watch-progress-notify-interval=5s"
	version, err := Version(ctx, "etcd")
	if strings.Contains(version, " 3.4.") || strings.Contains(version, " 3.5.") {
		return "--experimental-" + flag, nil
	}
	return "--" + flag, err
}

// awaitCaches keeps the first proxy from paying for the API server's own start.
func (a *apiServer) awaitCaches(ctx context.Context) error {
	nothing := metav1.ListOptions{ResourceVersion: "0", LabelSelector: "no-such-label"}
	return lab.Eventually(ctx, 5*time.Minute, func() error {
		_, errServices := a.client.CoreV1().Services("").List(ctx, nothing)
		_, errSlices := a.client.DiscoveryV1().EndpointSlices("").List(ctx, nothing)
		return errors.Join(errServices, errSlices)
	})
}

// restart is a crash: a graceful stop would wait a minute for the watches.
func (a *apiServer) restart(ctx context.Context) error {
	a.APIServer.Kill()
	if err := a.StartAPIServer(ctx); err != nil {
		return err
	}
	return a.awaitCaches(ctx)
}

func (a *apiServer) close() {
	if a.ControlPlane != nil {
		a.Close()
	}
	_ = os.RemoveAll(a.dir) // It is a temporary folder.
}

func (a *apiServer) auditLog() string { return filepath.Join(a.dir, "audit.log") }

// requests counts all that proxies have sent so far.
func (a *apiServer) requests() (int, error) {
	log, err := os.ReadFile(a.auditLog())
	return bytes.Count(log, []byte("\n")), err
}

func (a *apiServer) ensureNode(ctx context.Context, address netip.Addr) error {
	nodes := a.client.CoreV1().Nodes()
	if _, err := nodes.Get(ctx, dataset.LocalNode, metav1.GetOptions{}); err == nil {
		return nil
	}
	_, err := nodes.Create(ctx, dataset.Node(address), metav1.CreateOptions{})
	return err
}

func (a *apiServer) setEndpoints(ctx context.Context, slice *dataset.Slice, endpoints []netip.Addr) error {
	return a.stageEndpoints(slice, endpoints)(ctx)
}

// stageEndpoints changes the dataset now, and returns the write, which any goroutine may send.
func (a *apiServer) stageEndpoints(slice *dataset.Slice, endpoints []netip.Addr) (write func(context.Context) error) {
	if _, changed := a.original[slice]; !changed {
		a.original[slice] = slice.Endpoints
	}
	slice.Endpoints = endpoints
	object := slice.Object()
	object.UID = "" // The API server gives its own to a slice that it creates.
	return func(ctx context.Context) error {
		_, err := a.client.DiscoveryV1().EndpointSlices(object.Namespace).Update(ctx, object, metav1.UpdateOptions{})
		if err != nil {
			return fmt.Errorf("update slice %s: %w", object.Name, err)
		}
		return nil
	}
}

// create writes a Service and then its slices, in the order of a real cluster.
func (a *apiServer) create(ctx context.Context, service *dataset.Service) error {
	var stored *corev1.Service
	services := a.client.CoreV1().Services(service.Namespace)
	afterRestart := wait.Backoff{Duration: 50 * time.Millisecond, Steps: 600}
	err := retry.OnError(afterRestart, lab.IsWarmingUp, func() (err error) {
		stored, err = services.Create(ctx, service.Object(), metav1.CreateOptions{})
		return err
	})
	if err != nil {
		return fmt.Errorf("create Service %s: %w", service.Name, err)
	}
	service.UID = stored.UID
	a.created = append(a.created, service)
	for _, slice := range service.Slices {
		_, err := a.client.DiscoveryV1().EndpointSlices(service.Namespace).
			Create(ctx, slice.Object(), metav1.CreateOptions{})
		if err != nil {
			return fmt.Errorf("create slice %s: %w", slice.Name, err)
		}
	}
	return nil
}

// undoChanges gives the next proxy the data that the last one started with.
func (a *apiServer) undoChanges(ctx context.Context) error {
	var errs []error
	for slice, endpoints := range a.original {
		errs = append(errs, a.setEndpoints(ctx, slice, endpoints))
	}
	for _, service := range a.created {
		errs = append(errs,
			a.client.CoreV1().Services(service.Namespace).Delete(ctx, service.Name, metav1.DeleteOptions{}))
		for _, slice := range service.Slices {
			errs = append(errs, a.client.DiscoveryV1().EndpointSlices(service.Namespace).
				Delete(ctx, slice.Name, metav1.DeleteOptions{}))
		}
	}
	clear(a.original)
	a.created = nil
	return errors.Join(errs...)
}
