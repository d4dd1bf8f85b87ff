package config

// LacksScheduler reports whether the settings ask for a scheduler of IPVS that Sluice has nothing like.
func (s *Settings) LacksScheduler() bool {
	_, known := ipvsSchedulers[s.Config.IPVS.Scheduler]
	return s.Config.Mode == modeIPVS && !known
}
