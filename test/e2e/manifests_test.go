package e2e

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/yaml"

	"github.com/sluice/sluice/test/lab"
)

// startOnManifests runs Sluice on node a with no API server.
func (w *world) startOnManifests(path string, flags ...string) {
	w.Helper()
	options := w.options(append(flags, "--manifests="+path)...)
	options.Kubeconfig = ""
	w.startOn(w.a, options)
}

// save replaces a file in one step, as editors and ConfigMap volumes do.
func (w *world) save(path, text string) {
	w.Helper()
	draft := filepath.Join(w.TempDir(), "draft")
	w.must(os.WriteFile(draft, []byte(text), 0o600))
	w.must(os.Rename(draft, path))
}

func (w *world) documents(objects ...runtime.Object) string {
	w.Helper()
	var documents []string
	for _, object := range objects {
		data, err := yaml.Marshal(object)
		w.must(err)
		documents = append(documents, string(data))
	}
	return strings.Join(documents, "---\n")
}

func TestManifestsAreFollowed(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		web := lab.Service("default", "web", corev1.ServiceTypeClusterIP, lab.TCP, lab.UDP)
		web.Spec.ClusterIPs = []string{"10.96.0.50", "fd00:10:96::50"}
		web.Spec.ClusterIP = web.Spec.ClusterIPs[0]
		slices := func(pod *lab.Pod) string {
			return w.documents(sliceOf(web, lab.IPv4, pod.Endpoint), sliceOf(web, lab.IPv6, pod.Endpoint))
		}
		dir := w.TempDir()
		servicePath, slicesPath := filepath.Join(dir, "service.yaml"), filepath.Join(dir, "slices.yaml")
		w.save(servicePath, w.documents(w.a.Object(), web))
		w.startOnManifests(dir)
		w.expect(w.client, clusterIP(web), refused)

		w.save(slicesPath, slices(w.a1))
		w.await(w.client, clusterIP(web), servedBy(w.a1))

		w.save(slicesPath, "apiVersion: v1\nkind: Service\n\tmetadata: {\n")
		w.awaitLog(`slices\.yaml(:|, line )[23]\b.*tab`)
		w.expect(w.client, clusterIP(web), servedBy(w.a1))

		// As Notepad saves it, with an empty document at either end.
		w.save(slicesPath, "\ufeff"+strings.ReplaceAll("---\n---\n"+slices(w.b1)+"---\n", "\n", "\r\n"))
		w.await(w.client, clusterIP(web), servedBy(w.b1))

		w.must(os.Remove(servicePath))
		w.await(w.client, clusterIP(web), unserved)
	})
}

func TestManifestsFromKubectl(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		web := w.exposed(ready(w.a1, w.b1), externalLocal)
		kubectl, err := lab.FindBinary("kubectl")
		w.must(err)
		for _, format := range []string{"yaml", "json"} {
			dump, err := w.a.Run(kubectl, "--kubeconfig="+controlPlane.AdminKubeconfig, "--cache-dir="+w.a.Dir,
				"get", "services,endpointslices,nodes", "--namespace="+w.namespace, "--output="+format)
			w.must(err)
			path := filepath.Join(w.TempDir(), "dump."+format)
			w.save(path, dump)
			w.startOnManifests(path)

			w.expect(w.client, clusterIP(web), servedBy(w.a1, w.b1))
			w.expect(w.outside, balancer, servedBy(w.a1))

			w.save(path, "")
			w.await(w.outside, nodePort(w.a, web), closedPort)
		}
	})
}

// An API server picks UIDs itself, so only manifests can put a slice before its owner.
func TestASliceIsJudgedAgainWhenItsServiceChanges(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		web := lab.Service("default", "web", corev1.ServiceTypeClusterIP, lab.TCP, lab.UDP)
		web.UID, web.Spec.ClusterIP, web.Spec.ClusterIPs = "second", "10.96.0.50", []string{
			"10.96.0.50", "fd00:10:96::50",
		}
		dir := w.TempDir()
		w.save(filepath.Join(dir, "slices.yaml"),
			w.documents(w.a.Object(), sliceOf(web, lab.IPv4, w.b1.Endpoint), sliceOf(web, lab.IPv6, w.b1.Endpoint)))
		web.UID = "first"
		first4, first6 := sliceOf(web, lab.IPv4, w.a1.Endpoint), sliceOf(web, lab.IPv6, w.a1.Endpoint)
		first4.Name, first6.Name = "first-4", "first-6"
		w.save(filepath.Join(dir, "first.yaml"), w.documents(first4, first6))
		w.startOnManifests(dir)

		for _, step := range []struct {
			uid  types.UID
			want want
		}{{"first", servedBy(w.a1)}, {"third", servedBy(w.a1, w.b1)}, {"second", servedBy(w.b1)},
			{"", servedBy(w.a1, w.b1)}} {
			web.UID = step.uid
			w.save(filepath.Join(dir, "service.yaml"), w.documents(web))
			w.await(w.client, clusterIP(web), step.want)
		}
	})
}
