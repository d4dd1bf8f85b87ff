package main

import (
	"fmt"
	"strings"
	"time"

	"github.com/sluice/sluice/test/scale/results"
)

// A line is one proxy's attempts.
type line struct {
	name     string
	attempts []attempt
}

// draw returns a chart with a bar for each half second of each line.
func draw(lines []line) string {
	const (
		step                         = 500 * time.Millisecond
		bars                         = int((before + after) / step)
		width, left, top             = 860, 170, 76
		barWidth, rowHeight, perUnit = 32, 96, 6
	)
	height := top + len(lines)*rowHeight + 30
	var b strings.Builder
	text := func(class string, x, y int, words string) {
		fmt.Fprintf(&b, `<text class="%s" x="%d" y="%d">%s</text>`+"\n", class, x, y, words)
	}
	const title = "One of three pods dies with its node, and the API still calls it ready"
	fmt.Fprintf(&b,
		`<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" viewBox="0 0 %[1]d %[2]d" role="img">
<title>%s</title>
<style>%s.failed{fill:#cf222e}.slowed{fill:#d4a72c}</style>
<rect class="card" x=".5" y=".5" width="%d" height="%d" rx="8"/>
`, width, height, title, results.ChartStyle, width-1, height-1)
	text("head", 24, 34, title)
	text("dim", 24, 54, fmt.Sprintf("%d connects a second, by when they began. "+
		"Red ones failed, and yellow ones succeeded with a repeated SYN.", rate))
	for row, l := range lines {
		base := top + (row+1)*rowHeight - 10
		counts, totals := map[string]*[bars]int{"failed": {}, "slowed": {}}, map[string]int{}
		for _, a := range l.attempts {
			if class := map[bool]string{true: "failed", false: "slowed"}[a.failed]; a.failed || a.slowed {
				counts[class][(a.began+before)/step]++
				totals[class]++
			}
		}
		text("title", 24, base-22, l.name)
		text("dim", 24, base-4, fmt.Sprintf("%d failed, %d slowed", totals["failed"], totals["slowed"]))
		for bar := range bars {
			y := base
			for _, class := range []string{"failed", "slowed"} {
				if size := counts[class][bar] * perUnit; size > 0 {
					y -= size
					fmt.Fprintf(&b, `<rect class="%s" x="%d" y="%d" width="%d" height="%d"/>`+"\n",
						class, left+bar*barWidth, y, barWidth-2, size)
				}
			}
		}
		fmt.Fprintf(&b, `<rect class="upstream" x="%d" y="%d" width="%d" height="1"/>`+"\n", left, base, bars*barWidth)
	}
	for at := -before; at <= after; at += 2 * time.Second {
		label := fmt.Sprintf("%+.0f s", at.Seconds())
		if at == 0 {
			label = "fault"
		}
		text("dim", left+int((at+before)/step)*barWidth-12, height-18, label)
	}
	return b.String() + "</svg>\n"
}
