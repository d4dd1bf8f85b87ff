package config

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/spf13/pflag"
	"golang.org/x/text/encoding/unicode"

	"github.com/sluice/sluice/internal/host/nstest"
	"github.com/sluice/sluice/internal/host/sysctl"
)

func TestMain(m *testing.M) { nstest.Main(m) }

const header = "apiVersion: kubeproxy.config.k8s.io/v1alpha1\nkind: KubeProxyConfiguration\n"

func writeFile(t *testing.T, text string) string {
	path := filepath.Join(t.TempDir(), "file")
	if err := os.WriteFile(path, []byte(text), 0o644); err != nil {
		t.Fatal(err)
	}
	return path
}

func configFlag(t *testing.T, text string) string { return "--config=" + writeFile(t, text) }

func load(args ...string) (*Settings, error) {
	o, fs := NewOptions(), pflag.NewFlagSet("", pflag.ContinueOnError)
	o.AddFlags(fs)
	if err := fs.Parse(args); err != nil {
		return nil, err
	}
	return o.Load()
}

func mustLoad(t *testing.T, args ...string) *Settings {
	t.Helper()
	s, err := load(args...)
	if err != nil {
		t.Fatal(err)
	}
	return s
}

func equal[T any](t *testing.T, what string, got, want T) {
	t.Helper()
	if diff := cmp.Diff(want, got); diff != "" {
		t.Errorf("%s (-want +got):\n%s", what, diff)
	}
}

func expectError(t *testing.T, err error, want string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), want) {
		t.Errorf("error = %v\nwant %s", err, want)
	}
}

func expectWarnings(t *testing.T, s *Settings, want ...string) {
	t.Helper()
	all := strings.Join(s.Warnings, "\n")
	for _, part := range want {
		if !strings.Contains(all, part) {
			t.Errorf("no warning has %q", part)
		}
	}
	if len(s.Warnings) != len(want) || t.Failed() {
		t.Errorf("want %d warnings, got:\n%s", len(want), all)
	}
}

func TestFormsOfOneFile(t *testing.T) {
	const plain = header + "clusterCIDR: 10.244.0.0/16\niptables:\n  masqueradeAll: true\n"
	const asJSON = "{\n\t\"apiVersion\": \"kubeproxy.config.k8s.io\\/v1alpha1\", \"kind\": " +
		"\"KubeProxyConfiguration\",\n" +
		"\t\"clusterCIDR\": \"10.244.0.0/16\", \"iptables\": {\"masqueradeAll\": true}\n}"
	utf16 := func(order unicode.Endianness, text string) string {
		encoded, err := unicode.UTF16(order, unicode.UseBOM).NewEncoder().String(text)
		if err != nil {
			t.Fatal(err)
		}
		return encoded
	}
	want := mustLoad(t, "--cluster-cidr=10.244.0.0/16", "--masquerade-all").Config
	for name, text := range map[string]string{
		"plain":           plain,
		"CRLF":            strings.ReplaceAll(plain, "\n", "\r\n"),
		"BOM":             "\ufeff" + plain,
		"UTF-16LE":        utf16(unicode.LittleEndian, plain),
		"JSON":            asJSON,
		"JSON with BOM":   "\ufeff" + asJSON,
		"UTF-16BE JSON":   utf16(unicode.BigEndian, asJSON),
		"empty documents": "# proxy\n---\n---\n" + plain + "---\n",
		"YAML 1.1":        strings.Replace(plain, "true", "yes", 1),
	} {
		s := mustLoad(t, configFlag(t, text))
		equal(t, name, s.Config, want)
		expectWarnings(t, s)
	}
}

func TestKindsFile(t *testing.T) {
	s := mustLoad(t, configFlag(t, header+`metadata:
  name: config
mode: "iptables"
featureGates:
  "InPlacePodVerticalScaling": true
iptables:
  minSyncPeriod: 1s
conntrack:
  maxPerCore: 0
  tcpEstablishedTimeout: 0s
  tcpCloseWaitTimeout: 0s
`))
	equal(t, "conntrack", s.Conntrack(), sysctl.Conntrack{Min: 131072})
	equal(t, "minSyncPeriod", s.Config.IPTables.MinSyncPeriod.Duration, time.Second)
	expectWarnings(t, s, `unknown field "metadata"`, "InPlacePodVerticalScaling")
}

func TestIgnoredKeysWarn(t *testing.T) {
	s := mustLoad(t, configFlag(t, header+`udpIdleTimeout: 250ms
resourceContainer: /kube-proxy
conntrack: {max: 0}
clusterCidr: 10.0.0.0/8
oomScoreAdj: 1
oomScoreAdj: 2
`))
	expectWarnings(t, s, "udpIdleTimeout", "resourceContainer", "conntrack.max", "clusterCidr",
		`line 8: key "oomScoreAdj"`)
	equal(t, "clusterCIDR", s.Config.ClusterCIDR, "")
	equal(t, "oomScoreAdj", *s.Config.OOMScoreAdj, 2)
}

func TestFileBeatsMostFlags(t *testing.T) {
	s := mustLoad(t, configFlag(t, header+"hostnameOverride: file\nlogging: {verbosity: 4, format: json}\n"),
		"--hostname-override= Node-A ", "--v=0", "--kubeconfig=k", "--masquerade-all", "--nodeport-hold=off")
	equal(t, "node", s.NodeName, "node-a")
	equal(t, "verbosity", s.Config.Logging.Verbosity, 0)
	equal(t, "format", s.Config.Logging.Format, "json")
	equal(t, "masqueradeAll", s.Config.IPTables.MasqueradeAll, false)
	equal(t, "hold", s.NodePortHold, "off")
	expectWarnings(t, s, "--kubeconfig is ignored", "--masquerade-all is ignored")
}

func TestFlagBeatsEnvironment(t *testing.T) {
	t.Setenv("SLUICE_IPTABLES_BACKEND", "legacy")
	t.Setenv("SLUICE_PROBE_SERVICES", "a/b, c/d,")
	t.Setenv("SLUICE_PROBE_LIMIT", "nine")
	s := mustLoad(t, configFlag(t, header), "--probe-limit=7")
	equal(t, "backend", s.Backend, "legacy")
	equal(t, "services", s.ProbeServices, []string{"a/b", "c/d"})
	equal(t, "limit", s.ProbeLimit, 7)
	_, err := load()
	expectError(t, err, `SLUICE_PROBE_LIMIT: invalid value "nine"`)
}

func TestEmptyVariables(t *testing.T) {
	t.Setenv("SLUICE_NODEPORT_HOLD", "")
	t.Setenv("SLUICE_ADMIN_SOCKET", "")
	s := mustLoad(t)
	equal(t, "hold", s.NodePortHold, "accept-close")
	equal(t, "socket", s.AdminSocket, "")
}

func TestAnUnusedClusterCIDROnlyWarns(t *testing.T) {
	s := mustLoad(t, "--detect-local-mode=NodeCIDR", "--cluster-cidr=10.0.0.0/16,10.1.0.0/16")
	expectWarnings(t, s, "is not used in the NodeCIDR mode")
}

func TestListenAddresses(t *testing.T) {
	for args, want := range map[string]string{
		"--healthz-bind-address=":                           "0.0.0.0:10256",
		"--healthz-bind-address=::1":                        "[::1]:10256",
		"--healthz-bind-address=010.0.0.1 --healthz-port=7": "10.0.0.1:7",
		"--healthz-port=7":                                  "0.0.0.0:10256",
		"--healthz-port=0":                                  "",
	} {
		equal(t, args, mustLoad(t, strings.Fields(args)...).Config.HealthzBindAddress, want)
	}
}

func TestLocalhostNodePorts(t *testing.T) {
	for addresses, want := range map[string]bool{
		"": true, "fd00::/8": true, "0.0.0.0/0": true, "127.0.0.1/32": true, "primary,localhost": true, "all": true,
		"primary": false, "10.0.0.0/8": false,
	} {
		equal(t, addresses, mustLoad(t, "--nodeport-addresses="+addresses).LocalhostNodePorts(), want)
	}
	equal(t, "turned off", mustLoad(t, "--iptables-localhost-nodeports=false").LocalhostNodePorts(), false)
}

func TestWrongValuesNameTheField(t *testing.T) {
	for text, want := range map[string]string{
		"mode: kernelspace":                  "must be one of iptables, nftables, ipvs",
		"mode: IPTables":                     `mode (--proxy-mode): invalid value "IPTables"`,
		"bindAddress: node1":                 "bindAddress (",
		"metricsBindAddress: ':10249'":       "metricsBindAddress (",
		"healthzBindAddress: 0.0.0.0:70000":  "healthzBindAddress (",
		"clusterCIDR: 10.0.0.0":              "clusterCIDR (",
		"clusterCIDR: 10.0.0.0/8,11.0.0.0/8": "an IPv4 and an IPv6 one",
		"nodePortAddresses: [eth0]":          `nodePortAddresses (--nodeport-addresses): invalid value "eth0"`,
		"nodePortAddresses: primary":         `nodePortAddresses: invalid value "primary": must be a list`,
		"detectLocalMode: Pod":               "must be one of ClusterCIDR, NodeCIDR",
		"detectLocalMode: BridgeInterface":   "detectLocal.bridgeInterface (",
		"oomScoreAdj: -1001":                 "oomScoreAdj (",
		"hostnameOverride: ' '":              "hostnameOverride (",
		"iptables: {masqueradeBit: 32}":      "iptables.masqueradeBit (",
		"iptables: {masqueradeBit: '14'}":    `iptables.masqueradeBit: invalid value "14": must be a whole number`,
		"iptables: {masqueradeAll: 'true'}": "iptables.masqueradeAll: invalid value \"true\": " +
			"must be true or false",
		"iptables: {syncPeriod: 30}":              "iptables.syncPeriod: invalid value 30: must be a duration",
		"iptables: {syncPeriod: soon}":            `iptables.syncPeriod: invalid value "soon"`,
		"iptables: {syncPeriod: -1s}":             "iptables.syncPeriod (",
		"iptables: {minSyncPeriod: 1m}":           "must not exceed the sync period, 30s",
		"iptables: true":                          "iptables: invalid value true: must be a mapping",
		"conntrack: {min: -1}":                    "conntrack.min (",
		"clientConnection: {contentType: a/b}":    "clientConnection.contentType (",
		"featureGates: {A: 1}":                    "featureGates.A: invalid value 1",
		"logging: {format: xml}":                  "logging.format",
		"logging: {flushFrequency: often}":        "logging.flushFrequency: ",
		"iptables:\n\tmasqueradeAll: true":        "line 4 is indented with a tab",
		"mode:\u00a0iptables\na: b":               "line 3 has a non-breaking space",
		"```":                                     "line 3 is a Markdown fence",
		"oomScoreAdj: 5000\nconntrack: {min: -1}": "1000\nconntrack.min",
		"detectLocalMode: InterfaceNamePrefix\ndetectLocal: {interfaceNamePrefix: " +
			"'a -j DROP'}": "detectLocal.interfaceNamePrefix (",
	} {
		_, err := load(configFlag(t, header+text))
		expectError(t, err, want)
	}
	for flag, want := range map[string]string{
		"--iptables-backend=ebpf":  "SLUICE_IPTABLES_BACKEND",
		"--nodeport-hold=yes":      "accept-close, reserve, off",
		"--probe-services=web":     "must be namespace/name",
		"--probe-interval=0":       "--probe-interval",
		"--iptables-sync-period=0": "--iptables-sync-period",
		"--config=/absent":         "/absent: no such file",
		"--config=/":               "is a directory",
		"--config=/dev/zero":       "larger than 1 MiB",
	} {
		_, err := load(flag)
		expectError(t, err, want)
	}
}

func TestWrongFiles(t *testing.T) {
	for text, want := range map[string]string{
		"":                                "the file is empty",
		"- a":                             "not a mapping",
		"apiVersion: v1\nkind: Config":    `kind is "Config"`,
		"apiVersion: v1\nkind: ConfigMap": "this is the ConfigMap",
		"k\x00i\x00":                      "UTF-8",
		strings.Replace(header, "v1alpha1", "v1", 1): "must be kubeproxy.config.k8s.io/v1alpha1",
	} {
		_, err := load(configFlag(t, text))
		expectError(t, err, want)
	}
}

func TestImpossibleNodeNameWarns(t *testing.T) {
	for _, name := range []string{"$(NODE_NAME)", "**worker-1**", "worker-1\tmore", "\x1b[32mworker-1"} {
		expectWarnings(t, mustLoad(t, "--hostname-override="+name), "no Node can be called")
	}
	expectWarnings(t, mustLoad(t, "--hostname-override=IP-10-0-0-1.ec2.internal"))
}
