package trace

import (
	"fmt"
	"strings"
	"testing"

	"github.com/sluice/sluice/pkg/iptrestore"
)

// natChains reads lines of the form "CHAIN RULE".
func natChains(text string) Chains {
	chains := map[string][]string{}
	for line := range strings.Lines(text) {
		name, rule, _ := strings.Cut(strings.TrimSpace(line), " ")
		chains[name] = append(chains[name], rule)
	}
	return func(c iptrestore.Chain) ([]string, bool) {
		rules, ok := chains[c.Name]
		return rules, ok && c.Table == "nat"
	}
}

var hook = []iptrestore.Jump{{From: iptrestore.Chain{Table: "nat", Name: "PREROUTING"}, Rule: "-j KUBE-SERVICES"}}

const chainPerEndpoint = `KUBE-SERVICES -d 10.96.0.1/32 -p udp -m comment --comment "a -j b" ` +
	`-m udp --dport 53 -j KUBE-SVC-A
KUBE-SERVICES -d 10.97.0.0/16 -j KUBE-SVC-0TREE
KUBE-SERVICES -m addrtype --dst-type LOCAL -j KUBE-NODEPORTS
KUBE-SVC-0TREE -d 10.97.0.1/32 -p tcp -m tcp --dport 80 -j KUBE-SEP-C
KUBE-NODEPORTS -d 127.0.0.0/8 -p udp -m udp --dport 30053 -m nfacct --nfacct-name  x -j KUBE-SVC-A
KUBE-SVC-A -m recent --rcheck --seconds 9 --reap --name KUBE-SEP-B --mask 255.255.255.255 --rsource -j KUBE-SEP-B
KUBE-SVC-A -m statistic --mode random --probability 0.50000000000 -j KUBE-SEP-B
KUBE-SVC-A -j KUBE-SEP-C
KUBE-SEP-B -p udp -m udp -j DNAT --to-destination 10.0.0.2:53
KUBE-SEP-C -p udp -m udp -j DNAT --to-destination 10.0.0.1:53`

func TestAdoptedRulesOfEitherLayout(t *testing.T) {
	chains, found := natChains(chainPerEndpoint), map[string]string{}
	for frontend, chain := range Frontends(chains) {
		found[frontend.String()] = fmt.Sprint(Endpoints(chains, chain))
	}
	want := "map[10.96.0.1:53/UDP:[10.0.0.1:53 10.0.0.2:53] 10.97.0.1:80/TCP:[10.0.0.1:53] " +
		"30053/UDP:[10.0.0.1:53 10.0.0.2:53]]"
	if got := fmt.Sprint(found); got != want {
		t.Errorf("got  %s\nwant %s", got, want)
	}
}

func TestFollowRefusesWhatItCannotModel(t *testing.T) {
	for rule, want := range map[string]string{
		"-m multiport --sports 1,2 -j A": "cannot model --sports", "--every 0": "no share",
		"-j NOWHERE":       "does not exist",
		"-j KUBE-SERVICES": "over 15 chains", "-d": "has no value", "--probability 2": "no probability",
	} {
		_, err := Follow(natChains("KUBE-SERVICES "+rule), hook, Packet{})
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v", rule, err)
		}
	}
}

func FuzzSavedRules(f *testing.F) {
	f.Add(chainPerEndpoint)
	f.Fuzz(func(t *testing.T, text string) {
		chains := natChains(text)
		for frontend, chain := range Frontends(chains) {
			for _, e := range Endpoints(chains, chain) {
				if frontend.Port == 0 || !e.IsValid() {
					t.Errorf("%v leads to %v", frontend, e)
				}
			}
		}
	})
}
