package text

// Count is a number with a noun whose plural ends in "s".
func Count(n int, noun string) string { return count(n, noun) }

// More ends a list that was cut short by n entries.
func More(n int) Span { return more(n) }
