package results

import (
	"math"
	"strconv"
)

// Unit is what a figure's value counts.
type Unit string

const (
	seconds Unit = "seconds"
	bytes   Unit = "bytes"
	cores   Unit = "cores"
	share   Unit = "share"
	factor  Unit = "factor"
	count   Unit = "count"
)

func (u Unit) format(v float64) string {
	switch {
	case u == seconds && v >= 1:
		return round(v) + " s"
	case u == seconds && v >= 1e-3:
		return round(v*1e3) + " ms"
	case u == seconds:
		return round(v*1e6) + " µs"
	case u == bytes && v >= 1e6:
		return round(v/1e6) + " MB"
	case u == bytes:
		return round(v/1e3) + " kB"
	case u == cores:
		return round(v) + " cores"
	case u == share:
		return round(v*100) + "%"
	case u == factor:
		return strconv.FormatFloat(v, 'f', 2, 64)
	case v == math.Trunc(v):
		return strconv.FormatFloat(v, 'f', 0, 64)
	default:
		return round(v)
	}
}

// round keeps two significant digits, and all digits before the point.
func round(v float64) string {
	if v <= 0 {
		return "0"
	}
	decimals := max(0, 1-int(math.Floor(math.Log10(v))))
	return strconv.FormatFloat(v, 'f', decimals, 64)
}

// compare words a value against a reference. Both must be above zero.
func (u Unit) compare(value, reference float64) string {
	better, worse := "less", "more"
	if u == seconds {
		better, worse = "faster", "slower"
	}
	if value <= reference {
		return round(reference/value) + "× " + better
	}
	return round(value/reference) + "× " + worse
}
