package proxier

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/sluice/sluice/internal/dataplane/planes"
	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/plan"
)

// settings is a Config that has been checked, with the defaults filled in.
type settings struct {
	Config
	planner *plan.Planner
	probed  map[model.Name]bool // ProbeServices
}

func newSettings(c Config) (*settings, error) {
	defaults := DefaultConfig(c.NodeName)
	c.SyncPeriod = cmp.Or(c.SyncPeriod, defaults.SyncPeriod)
	c.NodePortHold = cmp.Or(c.NodePortHold, defaults.NodePortHold)
	c.IPVSDrainLimit = cmp.Or(c.IPVSDrainLimit, defaults.IPVSDrainLimit)
	if !slices.Contains([]string{"", planes.IPTables, planes.NFTables}, c.Dataplane) {
		return nil, fmt.Errorf("unknown data plane %q", c.Dataplane)
	}
	planner, err := plan.NewPlanner(c.Options)
	probed := map[model.Name]bool{}
	for _, entry := range c.ProbeServices {
		probed[model.ParseName(entry)] = true
	}
	return &settings{c, planner, probed}, err
}

func (s *settings) choice() planes.Choice {
	return planes.Choice{Mode: s.Mode, Dataplane: s.Dataplane, Backend: s.Backend}
}
