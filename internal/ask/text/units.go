package text

import (
	"fmt"
	"strconv"
	"time"

	"k8s.io/apimachinery/pkg/util/duration"
)

// number groups digits in threes.
func number[T int | uint64](n T) string {
	digits := strconv.FormatUint(uint64(n), 10)
	for i := len(digits) - 3; i > 0; i -= 3 {
		digits = digits[:i] + "," + digits[i:]
	}
	return digits
}

// Count is a number with a noun whose plural ends in "s".
func Count[T int | uint64](n T, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return number(n) + " " + noun
}

// lapse writes a duration as kubectl does, and short ones in milliseconds.
func lapse(d time.Duration) string {
	if d < 2*time.Second {
		return fmt.Sprintf("%dms", max(0, d.Round(time.Millisecond).Milliseconds()))
	}
	return duration.HumanDuration(d)
}
