package config

import (
	"fmt"
	"testing"
)

// allSections gives each mode's settings different values.
const allSections = `iptables: {syncPeriod: 7s, minSyncPeriod: 2s, masqueradeBit: 1, masqueradeAll: true}
ipvs: {syncPeriod: 8s, minSyncPeriod: 3s, scheduler: sh, excludeCIDRs: [192.0.2.0/24]}
nftables: {syncPeriod: 9s, minSyncPeriod: 4s, masqueradeBit: 2}
`

func TestEachModeReadsItsSection(t *testing.T) {
	for mode, want := range map[string]string{
		"":         "mode= 7s 2s bit=1 all=true localhost=true [] random",
		"iptables": "mode=iptables 7s 2s bit=1 all=true localhost=true [] random",
		"ipvs":     "mode=ipvs 8s 3s bit=1 all=true localhost=false [] source-hash",
		"nftables": "mode=nftables 9s 4s bit=2 all=false localhost=false [primary] random",
	} {
		for _, plane := range []string{"iptables", "nftables"} {
			c := mustLoad(t, "--dataplane="+plane,
				configFlag(t, fmt.Sprintf("%smode: %q\n%s", header, mode, allSections))).Proxier()
			equal(t, mode+" on "+plane, fmt.Sprintf("mode=%s %v %v bit=%d all=%t localhost=%t %v %s",
				c.Mode, c.SyncPeriod, c.MinSyncPeriod, c.MasqueradeBit, c.MasqueradeAll, c.LocalhostNodePorts,
				c.NodePortAddresses, c.Scheduler), want)
			equal(t, "data plane", c.Dataplane, plane)
			equal(t, "excluded", fmt.Sprint(c.IPVSExcludeCIDRs), "[192.0.2.0/24]")
		}
	}
}

func TestIPVSSchedulers(t *testing.T) {
	for name, want := range map[string]string{
		"": "round-robin", "rr": "round-robin", "wrr": "round-robin", "sh": "source-hash", "mh": "source-hash",
	} {
		s := mustLoad(t, "--proxy-mode=ipvs", "--ipvs-scheduler="+name)
		equal(t, name, s.Proxier().Scheduler, want)
		expectWarnings(t, s)
	}
	s := mustLoad(t, "--proxy-mode=ipvs", "--ipvs-scheduler=lblc")
	equal(t, "lblc", s.Proxier().Scheduler, "round-robin")
	expectWarnings(t, s, `no scheduler like "lblc"`)
	for _, name := range []string{"lc", "wlc", "sed", "nq"} {
		s := mustLoad(t, "--proxy-mode=ipvs", "--ipvs-scheduler="+name)
		equal(t, name, s.Proxier().Scheduler, "least-connection")
		expectWarnings(t, s)
	}
}

func TestIPVSSettingsWithoutEffectAreNamedOnce(t *testing.T) {
	const section = "ipvs: {strictARP: true, tcpTimeout: 1m, tcpFinTimeout: 1m, udpTimeout: 1m}"
	expectWarnings(t, mustLoad(t, configFlag(t, header+"mode: ipvs\n"+section)), "ipvs.tcpTimeout",
		"ipvs.tcpFinTimeout", "ipvs.udpTimeout")
	expectWarnings(t, mustLoad(t, configFlag(t, header+section)))
}

func TestWrongValuesAreNamedInTheModesSection(t *testing.T) {
	for text, want := range map[string]string{
		"mode: nftables\nnftables: {masqueradeBit: 32}": "nftables.masqueradeBit (",
		"mode: nftables\nnftables: {minSyncPeriod: 1m}": "nftables.minSyncPeriod (",
		"mode: ipvs\nipvs: {syncPeriod: -1s}":           "ipvs.syncPeriod (--ipvs-sync-period)",
		"mode: ipvs\nipvs: {excludeCIDRs: [eth0]}":      "ipvs.excludeCIDRs (",
		"mode: ipvs\nipvs: {udpTimeout: -1s}":           "ipvs.udpTimeout (",
	} {
		_, err := load(configFlag(t, header+text))
		expectError(t, err, want)
	}
	_, err := load("--dataplane=ipvs")
	expectError(t, err, "SLUICE_DATAPLANE")
}
