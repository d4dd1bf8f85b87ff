package quarantine

import (
	"net/netip"
	"slices"
	"strings"
	"testing"
)

func TestSourceRangesOnlyTighten(t *testing.T) {
	parse := func(text string) (ranges []netip.Prefix) {
		for word := range strings.FieldsSeq(text) {
			ranges = append(ranges, netip.MustParsePrefix(word))
		}
		return ranges
	}
	for _, c := range []struct{ good, wanted, want string }{
		{"", "", ""},
		{"", "10.0.0.0/8", "10.0.0.0/8"},
		{"10.0.0.0/8", "", "10.0.0.0/8"},
		{"10.0.0.0/8", "10.1.0.0/16 192.0.2.0/24", "10.1.0.0/16"},
		{"10.1.0.0/16 192.0.2.0/24", "10.0.0.0/8", "10.1.0.0/16"},
		{"10.0.0.0/8", "192.0.2.0/24", "192.0.2.0/24"},
	} {
		if got := tightened(parse(c.good), parse(c.wanted)); !slices.Equal(got, parse(c.want)) {
			t.Errorf("from %q to %q: got %v, want %q", c.good, c.wanted, got, c.want)
		}
	}
}
