//go:build neighbours

package e2e

import (
	"slices"
	"testing"

	"github.com/sluice/sluice/test/lab"
)

// A proxyMode is a mode of kube-proxy, with the iptables backend of its nodes.
type proxyMode struct {
	name, flag string
	backend    lab.Backend
}

var (
	modeIPTables = proxyMode{"iptables", "--proxy-mode=iptables", lab.NFT}
	modeLegacy   = proxyMode{"legacy", "--proxy-mode=iptables", lab.Legacy}
	modeNFTables = proxyMode{"nftables", nftablesMode, lab.NFT}
	modeIPVS     = proxyMode{"ipvs", ipvsMode, lab.NFT}

	everyMode = []proxyMode{modeIPTables, modeNFTables, modeIPVS}
	// everyBackend is for programs that write iptables rules.
	everyBackend = []proxyMode{modeIPTables, modeLegacy, modeNFTables, modeIPVS}
)

// A site is a world whose nodes run another program beside a proxy in one mode.
type site struct {
	modeWorld
	mode proxyMode
}

// A trial says what must hold at a site.
type trial struct {
	// flags go to both proxies, after the mode.
	flags []string
	// upstreamPath is a folder in which kube-proxy looks first for its tools.
	upstreamPath string
	// nodes run a proxy. The default is node a alone.
	nodes []*lab.Node
	// started, if set, runs whenever the proxies have been started or replaced, while the traffic goes on.
	started func()
	// check runs once under each proxy, with no load. It may disturb anything, but must put it back.
	check func()
	// traffic adds streams to a load. All their requests must be served, through the swap and the rollback.
	traffic func(load)
}

// neighbourScenario has two subtests for each mode, each at a new site that setUp prepares with no proxy running.
//
//	MODE/swap   checks under kube-proxy, which proves the trial fair; swaps under traffic; checks again; rolls back
//	MODE/fresh  checks on nodes that Sluice starts from nothing
//
// kube-proxy's mode ipvs needs IPVS, so ipvs/swap exists only in a guest.
func neighbourScenario(t *testing.T, modes []proxyMode, setUp func(*site) trial) {
	t.Parallel()
	for _, mode := range modes {
		t.Run(mode.name, func(t *testing.T) {
			t.Parallel()
			if mode != modeIPVS || inGuest {
				atSite(t, "swap", mode, func(s *site) { s.playSwap(setUp(s)) })
			}
			atSite(t, "fresh", mode, func(s *site) {
				trial := setUp(s)
				s.runEverywhere(trial, s.options())
				trial.check()
			})
		})
	}
}

func atSite(t *testing.T, name string, mode proxyMode, play func(*site)) {
	variant(t, name, sluiceBinary, mode.backend, func(w *world) {
		s := &site{modeWorld{world: w}, mode}
		if inGuest {
			s.wait = guestAnswer
			_, err := w.a.Run("modprobe", "-a", "ip_vs", "ip_vs_rr", "ip_vs_sh", "dummy")
			w.must(err)
		}
		play(s)
	})
}

// newLoad is gentler in a guest, whose one slow processor also runs the other programs.
func (s *site) newLoad() load {
	l := s.world.newLoad()
	l.yields = inGuest
	return l
}

func (s *site) playSwap(trial trial) {
	upstream := s.upstreamOptions()
	upstream.PathFirst = trial.upstreamPath
	s.runEverywhere(trial, upstream)
	trial.check()
	if s.Failed() {
		s.Fatal("the trial is not fair: it fails under kube-proxy")
	}
	s.Log("the swap")
	s.replaceUnderTraffic(trial, s.options())
	trial.check()
	s.Log("the rollback")
	s.replaceUnderTraffic(trial, upstream)
}

func (s *site) replaceUnderTraffic(trial trial, options lab.ProxyOptions) {
	s.Helper()
	load := s.newLoad()
	trial.traffic(load)
	load.run()
	s.runEverywhere(trial, options)
	load.expectOnly(lab.Served)
}

// runEverywhere replaces the proxy on one node after the other, as a roll-out does.
func (s *site) runEverywhere(trial trial, options lab.ProxyOptions) {
	s.Helper()
	options.Flags = slices.Concat(options.Flags, []string{s.mode.flag}, trial.flags)
	if s.mode == modeIPVS && !lab.IsSluice(options.Binary) {
		// Each write runs about a hundred commands, so one every 30 s would keep a guest busy.
		options.Flags = append(options.Flags, "--ipvs-min-sync-period=0", "--ipvs-sync-period=1h")
	}
	if trial.nodes == nil {
		trial.nodes = []*lab.Node{s.a}
	}
	for _, node := range trial.nodes {
		s.startOn(node, options)
	}
	if trial.started != nil {
		trial.started()
	}
}
