// Package dataset makes up the Services and EndpointSlices of a large cluster,
// the same ones every time, and loads them into etcd.
package dataset

import (
	"fmt"
	"strconv"
	"strings"
)

const (
	maxServices  = 50_000
	maxEndpoints = 750_000
)

// Profile is the size of a cluster.
type Profile struct {
	Services  int
	Endpoints int // Of all Services together.
	// Affinity gives ClientIP affinity to all Services but the gauges.
	Affinity bool
}

const affinitySuffix = "+affinity"

// ParseProfile reads "10000x15" (Services and endpoints of each) or
// "16400:120000" (Services and endpoints in all). Either may end in "+affinity".
func ParseProfile(s string) (Profile, error) {
	size, affinity := strings.CutSuffix(s, affinitySuffix)
	left, right, each := strings.Cut(size, "x")
	if !each {
		left, right, _ = strings.Cut(size, ":")
	}
	services, errServices := strconv.ParseUint(left, 10, 31)
	endpoints, errEndpoints := strconv.ParseUint(right, 10, 31)
	if errServices != nil || errEndpoints != nil {
		return Profile{}, fmt.Errorf("profile %q: want SERVICESxENDPOINTS_EACH or SERVICES:ENDPOINTS_IN_ALL", s)
	}
	if each {
		endpoints *= services
	}
	if services == 0 || services > maxServices || endpoints > maxEndpoints {
		return Profile{}, fmt.Errorf("profile %q: want 1 to %d Services and at most %d endpoints", s, maxServices,
			maxEndpoints)
	}
	return Profile{int(services), int(endpoints), affinity}, nil
}

// String is the shortest form that ParseProfile reads.
func (p Profile) String() string {
	text := fmt.Sprintf("%d:%d", p.Services, p.Endpoints)
	if p.Endpoints%p.Services == 0 {
		text = fmt.Sprintf("%dx%d", p.Services, p.Endpoints/p.Services)
	}
	if p.Affinity {
		text += affinitySuffix
	}
	return text
}

// FileName is String without a colon.
func (p Profile) FileName() string { return strings.ReplaceAll(p.String(), ":", "-") }

// endpointsOf is the number of endpoints of the i-th Service.
func (p Profile) endpointsOf(i int) int {
	if i < p.Endpoints%p.Services {
		return p.Endpoints/p.Services + 1
	}
	return p.Endpoints / p.Services
}
