package config

import (
	"bytes"
	"fmt"
	"maps"
	"os"
	"slices"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/sluice/sluice/internal/source/textfile"
)

// RESTConfig says how to reach the API server: by the kubeconfig and --master,
// or, with neither, as the pod's service account.
func (s *Settings) RESTConfig() (*rest.Config, error) {
	connection := s.Config.ClientConnection
	config, err := s.credentials(connection.Kubeconfig)
	if err != nil {
		return nil, err
	}
	config.ContentType, config.AcceptContentTypes = connection.ContentType, connection.AcceptContentTypes
	config.QPS, config.Burst = connection.QPS, int(connection.Burst)
	return config, nil
}

func (s *Settings) credentials(kubeconfig string) (*rest.Config, error) {
	if kubeconfig == "" && s.master == "" {
		config, err := rest.InClusterConfig()
		if err != nil {
			return nil, fmt.Errorf("no API server to watch: set %s, --master or --manifests, or run in a pod: %w",
				describe("kubeconfig"), err)
		}
		return config, nil
	}
	config, err := clientcmd.BuildConfigFromFlags(s.master, kubeconfig)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", describe("kubeconfig"), ExplainKubeconfig(kubeconfig, err))
	}
	return config, nil
}

// ExplainKubeconfig adds the cause to client-go's error about a kubeconfig,
// which for most mistakes is only that no configuration has been provided.
func ExplainKubeconfig(path string, err error) error {
	data, readErr := os.ReadFile(path)
	if readErr != nil {
		return err
	}
	config, loadErr := clientcmd.Load(data)
	switch {
	case runtime.IsNotRegisteredError(loadErr):
		return fmt.Errorf(`%s is no kubeconfig: that has "kind: Config" and "apiVersion: v1"`, path)
	case loadErr != nil:
		text, _ := textfile.Read(bytes.NewReader(data), maxFileSize) // Without it there is just no hint.
		return fmt.Errorf("%w%s", err, text.Hint())
	case clientcmd.IsEmptyConfig(err):
		return fmt.Errorf("%s names no API server: %s", path, brokenLink(config))
	}
	return err
}

// brokenLink says where the way from current-context to a server ends.
func brokenLink(config *clientcmdapi.Config) string {
	context := config.Contexts[config.CurrentContext]
	switch {
	case len(config.Clusters) == 0:
		return "it has no clusters"
	case context == nil:
		return fmt.Sprintf("current-context is %q, but the contexts are %q",
			config.CurrentContext, slices.Sorted(maps.Keys(config.Contexts)))
	case config.Clusters[context.Cluster] == nil:
		return fmt.Sprintf("context %q uses the cluster %q, but the clusters are %q",
			config.CurrentContext, context.Cluster, slices.Sorted(maps.Keys(config.Clusters)))
	}
	return fmt.Sprintf("cluster %q has no server", context.Cluster)
}
