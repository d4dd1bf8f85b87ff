package model

import (
	"slices"

	"github.com/sluice/sluice/pkg/ipfamily"
)

// predates reports whether an earlier Service of the same name left the slice.
func (s *Slice) predates(service *Service) bool {
	return s.Owner != "" && service.UID != "" && s.Owner != service.UID
}

func (e Entry) slicesOf(family ipfamily.Family) []*Slice {
	return filter(e.Slices, func(s *Slice) bool { return s.Family == family })
}

// usedSlices returns the slices that give the Service its endpoints in a family.
//
// Those of an earlier Service may name addresses that other pods have by now. But
// they are all there is until the controller has written the new Service's first
// slice, and for good after a restore from a backup, which changes every UID. So
// they are set aside only once the Service owns a slice in that family.
func (e Entry) usedSlices(family ipfamily.Family) []*Slice {
	all := e.slicesOf(family)
	if !slices.ContainsFunc(all, func(s *Slice) bool { return s.Owner == e.Service.UID }) {
		return all
	}
	return filter(all, func(s *Slice) bool { return !s.predates(e.Service) })
}

// InheritedSlices returns the sorted names of an earlier Service's slices that
// are still in use in a family.
func (e Entry) InheritedSlices(family ipfamily.Family) []string {
	if e.Service == nil {
		return nil
	}
	var names []string
	for _, s := range e.usedSlices(family) {
		if s.predates(e.Service) {
			names = append(names, s.Name)
		}
	}
	slices.Sort(names)
	return names
}
