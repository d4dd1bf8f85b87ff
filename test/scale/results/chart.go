package results

import (
	"fmt"
	"html"
	"slices"
	"strings"
)

// A chart brings its own background, so it reads the same on light and dark pages.
const (
	chartWidth  = 860
	chartMargin = 24
	headHeight  = 76
	columns     = 2
	panelWidth  = (chartWidth - chartMargin) / columns
	nameWidth   = 122
	barWidth    = 150
	rowHeight   = 19
	panelExtra  = 38 // A panel's title and the gap below it.

	// ChartStyle is the style sheet of all the project's charts.
	ChartStyle = `text{font:12px system-ui,-apple-system,"Segoe UI",Helvetica,Arial,sans-serif;fill:#1f2328}` +
		`.head{font-size:18px;font-weight:600}.title{font-size:13px;font-weight:600}` +
		`.dim{fill:#59636e}.ratio{font-weight:600}` +
		`.card{fill:#fff;stroke:#d1d9e0}.upstream{fill:#9aa4af}.other{fill:#0969da}` +
		`@media(prefers-color-scheme:dark){text{fill:#f0f6fc}.dim{fill:#9198a1}` +
		`.card{fill:#0d1117;stroke:#3d444d}.upstream{fill:#656c76}.other{fill:#4493f8}}`
)

var headlineMetrics = []Metric{Start, Restart, Add, Remove, NewService, ChurnLag, ChurnCPU, Memory}

// A panel is one group of bars, on a linear scale of its own.
type panel struct {
	title   string
	figures []Figure
}

// charts returns SVG documents by file name.
func (s *Set) charts() map[string]string {
	files := map[string]string{}
	add := func(name, title string, panels []panel) {
		panels = slices.DeleteFunc(panels, func(p panel) bool { return len(p.figures) == 0 })
		if len(panels) > 0 {
			files[name+".svg"] = s.chart(title, panels)
		}
	}
	ranked := slices.DeleteFunc(Metrics(), func(m Metric) bool { return !m.describe().ranked })
	var connect []panel
	for _, profile := range s.profiles() {
		add("profile-"+strings.ReplaceAll(profile, ":", "-"), "Profile "+profile, s.panels(profile, ranked))
		connect = append(connect, s.panel("Profile "+profile, profile, Connect))
	}
	add("connect", "Connect time", connect)
	add("headline", "10,000 Services with 150,000 endpoints", s.panels(headlineProfile, headlineMetrics))
	return files
}

func (s *Set) panels(profile string, metrics []Metric) []panel {
	var panels []panel
	for _, m := range metrics {
		panels = append(panels, s.panel(m.describe().title, profile, m))
	}
	return panels
}

func (s *Set) panel(title, profile string, metric Metric) panel {
	p := panel{title: title}
	for _, proxy := range s.proxies(profile) {
		if f, ok := s.Get(Key{profile, proxy, metric}); ok {
			p.figures = append(p.figures, f)
		}
	}
	return p
}

func (s *Set) chart(title string, panels []panel) string {
	var body strings.Builder
	y := headHeight
	for row := range slices.Chunk(panels, columns) {
		bars := 0
		for column, p := range row {
			s.drawPanel(&body, p, chartMargin+column*panelWidth, y)
			bars = max(bars, len(p.figures))
		}
		y += bars*rowHeight + panelExtra
	}
	var b strings.Builder
	fmt.Fprintf(&b,
		`<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" viewBox="0 0 %[1]d %[2]d" role="img">`+"\n",
		chartWidth, y)
	fmt.Fprintf(&b, "<title>%s</title>\n<style>%s</style>\n", html.EscapeString(title), ChartStyle)
	fmt.Fprintf(&b, `<rect class="card" x=".5" y=".5" width="%d" height="%d" rx="8"/>`+"\n", chartWidth-1, y-1)
	drawText(&b, "head", chartMargin, 34, title)
	drawText(&b, "dim", chartMargin, 54,
		"Medians; shorter is better. Upstream is kube-proxy, and ratios are to its best mode in each group.")
	return b.String() + body.String() + "</svg>\n"
}

func (s *Set) drawPanel(b *strings.Builder, p panel, x, y int) {
	drawText(b, "title", x, y+12, p.title)
	longest := 0.0
	for _, f := range p.figures {
		if !f.GaveUp {
			longest = max(longest, f.Value)
		}
	}
	for i, f := range p.figures {
		top := y + 21 + i*rowHeight
		drawText(b, "dim", x, top+11, f.Proxy)
		if f.GaveUp {
			drawText(b, "dim", x+nameWidth, top+11, f.String())
			continue
		}
		class, width := "other", 1
		if isUpstream(f.Proxy) {
			class = "upstream"
		}
		if longest > 0 {
			width = max(1, int(f.Value/longest*barWidth+0.5))
		}
		fmt.Fprintf(b, `<rect class="%s" x="%d" y="%d" width="%d" height="13" rx="1"/>`+"\n", class, x+nameWidth, top,
			width)
		fmt.Fprintf(b, `<text x="%d" y="%d">%s<tspan class="ratio" dx="8">%s</tspan></text>`+"\n",
			x+nameWidth+width+6, top+11, html.EscapeString(f.String()), strings.TrimSuffix(s.versusUpstream(f), "†"))
	}
}

func drawText(b *strings.Builder, class string, x, y int, text string) {
	fmt.Fprintf(b, `<text class="%s" x="%d" y="%d">%s</text>`+"\n", class, x, y, html.EscapeString(text))
}
