package config

import (
	"cmp"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	logsapi "k8s.io/component-base/logs/api/v1"
	"k8s.io/kube-proxy/config/v1alpha1"
)

const (
	fileKind = "KubeProxyConfiguration"

	defaultHealthzPort = 10256
	defaultMetricsPort = 10249
)

// The ways to tell a pod's traffic from the rest.
const (
	detectClusterCIDR     = "ClusterCIDR"
	detectNodeCIDR        = "NodeCIDR"
	detectBridge          = "BridgeInterface"
	detectInterfacePrefix = "InterfaceNamePrefix"
)

// applyDefaults fills in what a file leaves out. Installers write zeros nearly
// everywhere, so a zero means "default" unless the field is a pointer. The one
// departure from kube-proxy is minSyncPeriod, which stays 0.
func applyDefaults(c *v1alpha1.KubeProxyConfiguration) {
	c.APIVersion, c.Kind = v1alpha1.SchemeGroupVersion.String(), fileKind
	orDefault(&c.DetectLocalMode, detectClusterCIDR)
	orDefault(&c.OOMScoreAdj, new(int32(-999)))
	orDefault(&c.ConfigSyncPeriod.Duration, 15*time.Minute)

	orDefault(&c.BindAddress, "0.0.0.0")
	everywhere, loopback := "0.0.0.0", "127.0.0.1"
	if address, err := parseAddr(c.BindAddress); err == nil && address.Is6() {
		everywhere, loopback = "::", "::1"
	}
	c.HealthzBindAddress = withPort(cmp.Or(c.HealthzBindAddress, everywhere), defaultHealthzPort)
	c.MetricsBindAddress = withPort(cmp.Or(c.MetricsBindAddress, loopback), defaultMetricsPort)

	orDefault(&c.IPTables.SyncPeriod.Duration, defaultSyncPeriod)
	orDefault(&c.IPVS.SyncPeriod.Duration, defaultSyncPeriod)
	orDefault(&c.NFTables.SyncPeriod.Duration, defaultSyncPeriod)
	orDefault(&c.IPTables.MasqueradeBit, new(int32(14)))
	orDefault(&c.IPTables.LocalhostNodePorts, new(true))
	orDefault(&c.NFTables.MasqueradeBit, new(int32(14)))

	orDefault(&c.Conntrack.MaxPerCore, new(int32(32768)))
	orDefault(&c.Conntrack.Min, new(int32(131072)))
	orDefault(&c.Conntrack.TCPEstablishedTimeout, &metav1.Duration{Duration: 24 * time.Hour})
	orDefault(&c.Conntrack.TCPCloseWaitTimeout, &metav1.Duration{Duration: time.Hour})

	orDefault(&c.ClientConnection.ContentType, runtime.ContentTypeProtobuf)
	orDefault(&c.ClientConnection.QPS, 5)
	orDefault(&c.ClientConnection.Burst, 10)

	logsapi.SetRecommendedLoggingConfiguration(&c.Logging)
}

func orDefault[T comparable](field *T, value T) {
	*field = cmp.Or(*field, value)
}
