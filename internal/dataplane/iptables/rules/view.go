package rules

import (
	"strings"

	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/model/cow"
	"github.com/sluice/sluice/pkg/iptrestore"
)

// View is the chains of a Ruleset, for reading.
type View struct {
	options Options
	chains  cow.Map[iptrestore.Chain, ownedRules]
}

type ownedRules struct {
	rules []string
	owner *Owner // nil in a chain that all Services share
}

// Owner is the Service port that a chain belongs to.
type Owner struct {
	Service model.Name
	Port    model.ServicePort
}

func newView() View {
	return View{chains: cow.New[iptrestore.Chain, ownedRules](func(a, b iptrestore.Chain) int {
		if c := strings.Compare(a.Name, b.Name); c != 0 {
			return c
		}
		return strings.Compare(a.Table, b.Table)
	})}
}

// Snapshot returns, in constant time, a View that any goroutine may read.
func (r *Ruleset) Snapshot() View { return View{r.options, r.chains.Snapshot()} }

// Options returns the options last given.
func (v View) Options() Options { return v.options }

// Chain returns a chain's rules, which the caller must not change.
func (v View) Chain(chain iptrestore.Chain) ([]string, bool) {
	c, ok := v.chains.Get(chain)
	return c.rules, ok
}

// Chains returns every chain.
func (v View) Chains() map[iptrestore.Chain][]string {
	all := make(map[iptrestore.Chain][]string, v.chains.Len())
	for chain, c := range v.chains.All() {
		all[chain] = c.rules
	}
	return all
}

// Owner returns the Service port that a nat chain belongs to, or nil.
func (v View) Owner(chain string) *Owner {
	c, _ := v.chains.Get(nat(chain))
	return c.owner
}
