package results

import "slices"

// Median is the middle of the samples, of which there must be at least one.
func Median(samples []float64) float64 {
	sorted := slices.Sorted(slices.Values(samples))
	n := len(sorted)
	return (sorted[(n-1)/2] + sorted[n/2]) / 2
}

// Concentration is the chance that two picks out of the same window of
// consecutive picks are equal, as a multiple of that chance when all choices
// are equally likely. An even spread gives 1; if half of the choices get
// everything, it is 2. It needs far fewer picks than there are choices, so it
// can follow a set of choices that keeps changing. There must be two picks or more.
func Concentration[T comparable](picks []T, window, choices int) float64 {
	equal, pairs := 0, 0
	for chunk := range slices.Chunk(picks, window) {
		seen := map[T]int{}
		for i, pick := range chunk {
			equal += seen[pick]
			pairs += i
			seen[pick]++
		}
	}
	return float64(equal) / float64(pairs) * float64(choices)
}
