package compare

import (
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/sluice/sluice/internal/dataplane/planes"
	"github.com/sluice/sluice/internal/host"
	"github.com/sluice/sluice/internal/host/nstest"
	"github.com/sluice/sluice/internal/plan"
	"github.com/sluice/sluice/pkg/ipfamily"
	"github.com/sluice/sluice/pkg/iptrestore"
)

func TestMain(m *testing.M) { nstest.Main(m) }

// plainNode has web on 10.96.0.1:80 and the NodePort 30080, with the endpoint 10.244.1.2:8080.
func plainNode(t *testing.T, mode string, backend iptrestore.Backend) node {
	f := newFixture(mode)
	f.nodePort()
	n := node{mode: mode, plane: planes.IPTables}
	if mode == plan.ModeNFTables {
		n.plane, backend = planes.NFTables, ""
	}
	n.neighbours = newNeighbours(backend, []*plan.Plan{f.cluster(t).newest(ipfamily.IPv4)})
	return n
}

// expectCause wants one difference that has a cause with that ending, or none if it is empty.
func expectCause(t *testing.T, n node, want string) {
	t.Helper()
	found, err := n.affected(t.Context())
	switch {
	case err != nil:
		t.Error(err)
	case want == "" && len(found) == 0:
	case want == "" || len(found) != 1 || len(found[0].Causes) != 1 || !strings.HasSuffix(found[0].Causes[0], want):
		t.Errorf("got %+v, want the cause %q", found, want)
	}
}

func TestSettingsThatDiffer(t *testing.T) {
	for want, edit := range map[string]func(*node){
		"":                                     func(*node) {},
		"ipvs.scheduler is lc":                 func(n *node) { n.ipvs.Scheduler, n.lacksScheduler = "lc", true },
		"ipvs.tcpTimeout is 1m0s":              func(n *node) { n.ipvs.TCPTimeout.Duration = time.Minute },
		"ipvs.tcpFinTimeout is 1m0s":           func(n *node) { n.ipvs.TCPFinTimeout.Duration = time.Minute },
		"ipvs.udpTimeout is 1m0s":              func(n *node) { n.ipvs.UDPTimeout.Duration = time.Minute },
		"mode ipvs on the nftables data plane": func(n *node) { n.plane = planes.NFTables },
		"mode nftables on the iptables data plane": func(n *node) {
			n.mode, n.ipvs.TCPTimeout.Duration = plan.ModeNFTables, time.Minute // That mode does not read it.
		},
	} {
		n := plainNode(t, plan.ModeIPVS, iptrestore.NFT)
		edit(&n)
		expectCause(t, n, want)
	}
}

func feed(t *testing.T, input string, command ...string) {
	t.Helper()
	cmd := exec.Command(command[0], command[1:]...)
	cmd.Stdin = strings.NewReader(input)
	if out, err := cmd.CombinedOutput(); err != nil {
		t.Fatalf("%s: %v: %s", cmd, err, out)
	}
}

// load fills an iptables table for one test, from lines that "; " separates.
func load(t *testing.T, backend iptrestore.Backend, table, lines string) {
	restore, empty := "iptables-"+string(backend)+"-restore", ""
	if table == "filter" {
		empty = ":INPUT ACCEPT\n:FORWARD ACCEPT\n"
	}
	t.Cleanup(func() { feed(t, "*"+table+"\n"+empty+"COMMIT\n", restore) })
	feed(t, "*"+table+"\n"+strings.ReplaceAll(lines, "; ", "\n")+"\nCOMMIT\n", restore)
}

func TestNeighboursInIPTables(t *testing.T) {
	for _, c := range []struct{ name, mode, table, rules, want string }{
		{"INPUT policy", plan.ModeIPVS, "filter", ":INPUT DROP", "-P INPUT DROP"},
		{"the same in a mode that it treats alike", plan.ModeIPTables, "filter", ":INPUT DROP", ""},
		{"a policy that nothing reaches", plan.ModeIPVS, "filter", ":INPUT DROP; -A INPUT -j ACCEPT", ""},
		{"FORWARD policy, which Sluice passes", plan.ModeIPVS, "filter", ":FORWARD DROP", ""},
		{"a last rule, which it passes too", plan.ModeIPVS, "filter", "-A FORWARD -j REJECT", ""},
		{"a rule with a match", plan.ModeIPVS, "filter", "-A FORWARD -i eth0 -j DROP", "-A FORWARD -i eth0 -j DROP"},
		{"a rule that translated traffic passes", plan.ModeIPVS, "filter",
			"-A FORWARD -m conntrack --ctstate DNAT -j ACCEPT; -A FORWARD -i eth0 -j DROP", ""},
		{"a network policy", plan.ModeIPVS, "filter",
			":KUBE-POD-FW-1 -; -A FORWARD -d 10.244.1.2 -j KUBE-POD-FW-1; -A KUBE-POD-FW-1 -j DROP",
			"KUBE-POD-FW-1 -j DROP"},
		{"a network policy for another pod", plan.ModeIPVS, "filter",
			":POD -; -A FORWARD -d 10.244.1.3 -j POD; -A POD -j DROP", ""},
		{
			"NodePorts closed", plan.ModeIPVS, "filter",
			"-A INPUT -p tcp --dport 30000:32767 -j DROP", "30000:32767 -j DROP",
		},
		{"all but one port closed", plan.ModeIPVS, "filter", "-A INPUT -p tcp ! --dport 22 -j DROP", "22 -j DROP"},
		{"other traffic", plan.ModeIPVS, "filter", "-A INPUT -p tcp -m multiport --dports 22,25 -j DROP; " +
			"-A INPUT -p icmp -j DROP; -A FORWARD -m conntrack --ctstate INVALID -j DROP", ""},
		{"kube-proxy's own", plan.ModeIPVS, "filter",
			":KUBE-IPVS-FILTER -; -A INPUT -j KUBE-IPVS-FILTER; -A KUBE-IPVS-FILTER -j REJECT", ""},

		{"NOTRACK", plan.ModeIPVS, "raw", "-A PREROUTING -d 10.96.0.0/12 -j NOTRACK", "-j NOTRACK"},
		{"NOTRACK for replies", plan.ModeIPVS, "raw", "-A PREROUTING -p tcp --sport 8080 -j CT --notrack",
			"-j CT --notrack"},
		{"NOTRACK on an address of its own", plan.ModeIPVS, "raw",
			"-A PREROUTING -d 169.254.20.10 -p tcp --dport 80 -j NOTRACK; " +
				"-A OUTPUT -s 169.254.20.10 -p tcp --sport 80 -j NOTRACK", ""},

		{"marks in nat", plan.ModeNFTables, "nat", "-A PREROUTING -j CONNMARK --set-mark 0x80", "0x80/0xffffffff"},
		{"marks behind IPVS's jump, which NodePorts pass", plan.ModeIPVS, "nat",
			":KUBE-SERVICES -; -A PREROUTING -j KUBE-SERVICES; -A PREROUTING -j MARK --set-mark 0x80",
			"0x80/0xffffffff"},
		{"a host port behind it", plan.ModeIPVS, "nat", ":KUBE-SERVICES -; -A PREROUTING -j KUBE-SERVICES; " +
			"-A PREROUTING -p tcp --dport 80 -j DNAT --to 10.244.0.9", ""},
		{"marks behind the same jump", plan.ModeIPTables, "nat", "-A PREROUTING -j CONNMARK --set-mark 0x80", ""},
		{"Docker's resolver", plan.ModeNFTables, "nat",
			":DOCKER -; -A OUTPUT -d 172.18.0.1 -j DOCKER; -A DOCKER -p tcp --dport 80 -j DNAT --to 127.0.0.11:4000",
			""},
		{"leftovers of iptables", plan.ModeNFTables, "nat", ":KUBE-SVC-NPX46M4PTMTKRN6Y -", "chains of Services"},
		{"the iptables mode's rules", plan.ModeIPTables, "nat", ":KUBE-SVC-NPX46M4PTMTKRN6Y -", ""},
	} {
		for _, backend := range host.Backends {
			t.Run(c.name+"/"+string(backend), func(t *testing.T) {
				load(t, backend, c.table, c.rules)
				expectCause(t, plainNode(t, c.mode, backend), c.want)
			})
		}
	}
}

func TestAPolicyInTheOtherBackend(t *testing.T) {
	load(t, iptrestore.Legacy, "filter", ":FORWARD DROP")
	expectCause(t, plainNode(t, plan.ModeIPVS, iptrestore.NFT), "IPv4, iptables-legacy: -t filter -P FORWARD DROP")
}

// iptables-nft-save prints nothing of a table that holds a native rule.
func TestAPolicyBesideANativeRule(t *testing.T) {
	load(t, iptrestore.NFT, "filter", ":INPUT DROP; :NATIVE -")
	feed(t, "add rule ip filter NATIVE numgen inc mod 2 0 counter\n", "nft", "-f", "-")
	t.Cleanup(func() { feed(t, "flush chain ip filter NATIVE\n", "nft", "-f", "-") })
	expectCause(t, plainNode(t, plan.ModeIPVS, iptrestore.NFT), "IPv4, iptables-nft: -t filter -P INPUT DROP")
}

func TestNeighboursInNFTables(t *testing.T) {
	const forward, nat = "type filter hook forward priority 0; ", "type nat hook prerouting priority "
	for _, c := range []struct {
		mode, chain string
		found       bool
	}{
		{plan.ModeIPVS, forward + "counter", false},
		{plan.ModeIPVS, forward + "policy drop", true},
		{plan.ModeIPVS, forward + "jump refuse", true},
		{plan.ModeIPVS, forward + "policy drop; ct status dnat accept", false},
		{plan.ModeIPVS, forward + "policy drop; ct status snat accept", true},
		{plan.ModeIPVS, "type filter hook input priority 0; tcp dport 30080 drop", true},
		{plan.ModeIPVS, "type filter hook prerouting priority raw; notrack", true},
		{plan.ModeNFTables, forward + "policy drop", false},
		{plan.ModeNFTables, nat + "dstnat; meta mark set 1", true},
		{plan.ModeNFTables, nat + "dstnat; meta mark 1 counter", false},
		{plan.ModeNFTables, nat + "dstnat + 10; meta mark set 1", false},
	} {
		t.Run(c.mode+" "+c.chain, func(t *testing.T) {
			below, want := "", ""
			if strings.Contains(c.chain, "jump") {
				below = "chain refuse { reject; }\n"
			}
			if c.found {
				want = `chain "base" of table "other"`
			}
			feed(t, "table inet other {\n"+below+"chain base { "+c.chain+"; }\n}\n", "nft", "-f", "-")
			t.Cleanup(func() { feed(t, "", "nft", "delete table inet other") })
			expectCause(t, plainNode(t, c.mode, iptrestore.NFT), want)
		})
	}
}
