package config

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/spf13/pflag"

	"github.com/sluice/sluice/test/lab"
)

// runUpstream returns the standard output of a Kubernetes binary.
func runUpstream(t *testing.T, name string, args ...string) string {
	t.Helper()
	binary, err := lab.FindBinary(name)
	if err != nil {
		t.Fatal(err)
	}
	var stderr strings.Builder
	cmd := exec.CommandContext(t.Context(), binary, args...)
	cmd.Stderr = &stderr
	output, err := cmd.Output()
	if err != nil {
		t.Fatalf("%s %v: %v\n%s", name, args, err, &stderr)
	}
	return string(output)
}

type flagShape struct {
	Shorthand, Default string
	TakesValue         bool
}

var helpLine = regexp.MustCompile(`(?m)^  (?:-(\w),|   ) --([\w-]+)( \S+)?  .*?(?:\(default "?(.*?)"?\))?$`)

func parseHelp(help string) map[string]flagShape {
	flags := map[string]flagShape{}
	for _, match := range helpLine.FindAllStringSubmatch(help, -1) {
		flags[match[2]] = flagShape{Shorthand: match[1], TakesValue: match[3] != "", Default: match[4]}
	}
	return flags
}

func TestFlagsAreUpstreams(t *testing.T) {
	want := parseHelp(runUpstream(t, "kube-proxy", "--help"))
	equal(t, "a sample of upstream's help", want["iptables-min-sync-period"],
		flagShape{TakesValue: true, Default: "1s"})
	want["iptables-min-sync-period"], want["ipvs-min-sync-period"] = flagShape{TakesValue: true},
		flagShape{TakesValue: true}
	delete(want, "help") // The command adds these two.
	delete(want, "version")

	o, fs := NewOptions(), pflag.NewFlagSet("", pflag.ContinueOnError)
	o.AddFlags(fs)
	got := parseHelp(fs.FlagUsages())
	o.groups.FlagSets[groupOwn].VisitAll(func(f *pflag.Flag) { delete(got, f.Name) })
	equal(t, "flags", got, want)
}

func kubeadmFile(t *testing.T) string {
	return runUpstream(t, "kubeadm", "config", "print", "init-defaults", "--component-configs=KubeProxyConfiguration")
}

func TestKubeadmsWholeFile(t *testing.T) {
	s := mustLoad(t, configFlag(t, kubeadmFile(t)))
	equal(t, "settings", s.Config, mustLoad(t, "--kubeconfig=/var/lib/kube-proxy/kubeconfig.conf").Config)
	expectWarnings(t, s, "3 documents")
}

// The written file shows every default, zero-value rule and precedence at once.
func TestWrittenConfigIsUpstreams(t *testing.T) {
	documents := strings.Split(kubeadmFile(t), "---\n")
	modeFlags := strings.Fields(`--masquerade-all --iptables-masquerade-bit=3
		--iptables-sync-period=9s --iptables-min-sync-period=2s
		--ipvs-sync-period=8s --ipvs-min-sync-period=3s --ipvs-scheduler=mh --nodeport-addresses=10.0.0.0/8`)
	for name, args := range map[string][]string{
		"defaults": nil,
		"kubeadm":  {configFlag(t, documents[len(documents)-1]), "--hostname-override=Node-1"},
		"IPv6":     {configFlag(t, header+"bindAddress: '::'\nhealthzBindAddress: fd00::1\n")},
		"dropped flags": {configFlag(t, header+"logging: {verbosity: 1}\n"), "--v=2", "--log-flush-frequency=9s",
			"--kubeconfig=k", "--conntrack-min=1"},
		"nftables":       {"--proxy-mode=nftables"},
		"ipvs":           {"--proxy-mode=ipvs"},
		"nftables flags": append([]string{"--proxy-mode=nftables"}, modeFlags...),
		"ipvs flags":     append([]string{"--proxy-mode=ipvs"}, modeFlags...),
		"nftables file":  {configFlag(t, header+"mode: nftables\n"+allSections)},
		"ipvs file":      {configFlag(t, header+"mode: ipvs\n"+allSections)},
		"iptables file":  {configFlag(t, header+allSections)},
		"literal zeros": {configFlag(t, header+`oomScoreAdj: 0
iptables: {masqueradeBit: 0, localhostNodePorts: false, syncPeriod: 0s}
conntrack: {maxPerCore: 0, min: 0, tcpEstablishedTimeout: 0s, tcpCloseWaitTimeout: 0s}
`)},
		"every flag": strings.Fields(`--bind-address=192.0.2.1 --bind-address-hard-fail
			--cluster-cidr=10.0.0.0/8,fd00::/48
			--config-sync-period=1m --conntrack-max-per-core=0 --conntrack-min=2 --conntrack-tcp-be-liberal
			--conntrack-tcp-timeout-close-wait=3s --conntrack-tcp-timeout-established=4s --conntrack-udp-timeout=5s
			--conntrack-udp-timeout-stream=6s --detect-local-mode=NodeCIDR --feature-gates=WatchList=true
			--healthz-bind-address=127.0.0.1:1 --metrics-bind-address=[::]:2 --hostname-override=n
			--iptables-localhost-nodeports=false --iptables-masquerade-bit=7 --iptables-min-sync-period=10s
			--iptables-sync-period=1m --ipvs-exclude-cidrs=10.0.0.0/8 --ipvs-min-sync-period=2s --ipvs-scheduler=rr
			--ipvs-strict-arp --ipvs-sync-period=3s --ipvs-tcp-timeout=1s --ipvs-tcpfin-timeout=2s --ipvs-udp-timeout=3s
			--kube-api-burst=0 --kube-api-content-type=application/json --kube-api-qps=8 --kubeconfig=k --masquerade-all
			--nodeport-addresses=primary --oom-score-adj=-998 --pod-bridge-interface=br0
			--pod-interface-name-prefix=veth --profiling --proxy-mode=iptables --logging-format=json -v=1`),
	} {
		t.Run(name, func(t *testing.T) {
			theirs, ours := filepath.Join(t.TempDir(), "theirs"), filepath.Join(t.TempDir(), "ours")
			runUpstream(t, "kube-proxy", append(args, "--write-config-to="+theirs)...)
			settings := mustLoad(t, args...)
			if err := settings.WriteFile(ours); err != nil {
				t.Fatal(err)
			}
			// kube-proxy reads 0s as 1s, so the two files mean the same to it.
			equal(t, "file", readFileText(t, ours),
				strings.Replace(readFileText(t, theirs), "minSyncPeriod: 1s", "minSyncPeriod: 0s", 1))
		})
	}
}

func readFileText(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}
