package running

import (
	"errors"
	"fmt"
	"net"
	"path/filepath"
	"strings"

	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/sluice/sluice/internal/config"
)

const serviceAccountDir = "/var/run/secrets/kubernetes.io/serviceaccount"

// ErrNoCluster says that there are no credentials to be found.
var ErrNoCluster = errors.New("no API server is known")

// OwnCredentials looks where kubectl does: in the given file, KUBECONFIG,
// ~/.kube/config, then the pod's service account.
func OwnCredentials(kubeconfig string) (*rest.Config, error) {
	rules := clientcmd.NewDefaultClientConfigLoadingRules()
	rules.ExplicitPath = kubeconfig
	rules.MigrationRules = nil // They would copy files.
	credentials, err := clientcmd.NewNonInteractiveDeferredLoadingClientConfig(rules,
		&clientcmd.ConfigOverrides{}).ClientConfig()
	switch {
	case err != nil && kubeconfig != "":
		return nil, config.ExplainKubeconfig(kubeconfig, err)
	case clientcmd.IsEmptyConfig(err):
		return nil, ErrNoCluster
	}
	return credentials, err
}

// Credentials returns the proxy's own way to the API server.
func (p Proxy) Credentials(kubeconfig string) (*rest.Config, error) {
	file, err := p.loadKubeconfig(kubeconfig)
	if err != nil {
		return nil, err
	}
	overrides := &clientcmd.ConfigOverrides{ClusterInfo: clientcmdapi.Cluster{Server: p.Flag("master")}}
	return clientcmd.NewDefaultClientConfig(*file, overrides).ClientConfig()
}

func (p Proxy) loadKubeconfig(path string) (*clientcmdapi.Config, error) {
	if path == "" {
		return p.inCluster()
	}
	data, err := p.readFile(path)
	if err != nil {
		return nil, err
	}
	file, err := clientcmd.Load(data)
	if err == nil {
		err = clientcmdapi.MinifyConfig(file)
	}
	if err == nil {
		err = p.inlineFiles(file, filepath.Dir(path))
	}
	if err != nil {
		return nil, fmt.Errorf("kubeconfig %s: %w", path, err)
	}
	return file, nil
}

// inCluster writes the service account of the proxy's pod as a kubeconfig.
func (p Proxy) inCluster() (*clientcmdapi.Config, error) {
	host, port := p.Getenv("KUBERNETES_SERVICE_HOST"), p.Getenv("KUBERNETES_SERVICE_PORT")
	if host == "" {
		if p.Flag("master") != "" {
			return clientcmdapi.NewConfig(), nil
		}
		return nil, ErrNoCluster
	}
	file := &clientcmdapi.Config{
		Clusters: map[string]*clientcmdapi.Cluster{"pod": {Server: "https://" + net.JoinHostPort(host, port),
			CertificateAuthority: "ca.crt"}},
		AuthInfos:      map[string]*clientcmdapi.AuthInfo{"pod": {TokenFile: "token"}},
		Contexts:       map[string]*clientcmdapi.Context{"pod": {Cluster: "pod", AuthInfo: "pod"}},
		CurrentContext: "pod",
	}
	return file, p.inlineFiles(file, serviceAccountDir)
}

// inlineFiles replaces the paths in a kubeconfig, which mean something only
// where the proxy runs, by their contents.
func (p Proxy) inlineFiles(file *clientcmdapi.Config, dir string) error {
	var errs []error
	inline := func(path *string, data *[]byte) {
		if *path == "" {
			return
		}
		content, err := p.readFile(clientcmdapi.ResolvePath(*path, dir))
		*path, *data, errs = "", content, append(errs, err)
	}
	for _, cluster := range file.Clusters {
		inline(&cluster.CertificateAuthority, &cluster.CertificateAuthorityData)
	}
	for _, user := range file.AuthInfos {
		if user.Exec != nil && !p.sharesFiles() {
			return errors.New("its credential plugin runs only in the proxy's container: " +
				"run there, or give --kubeconfig")
		}
		token := []byte(user.Token)
		inline(&user.TokenFile, &token)
		inline(&user.ClientCertificate, &user.ClientCertificateData)
		inline(&user.ClientKey, &user.ClientKeyData)
		user.Token = strings.TrimSpace(string(token))
	}
	return errors.Join(errs...)
}
