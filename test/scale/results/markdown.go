package results

import (
	"fmt"
	"slices"
	"strings"
	"time"
)

func (s *Set) markdown() string {
	var b strings.Builder
	b.WriteString("# Scale results\n\n" +
		"Figures are medians, and less is better. Ratios are to upstream's best mode in that row.\n" +
		"A raised number names the figure's run, and † marks a ratio between figures of two runs.\n")
	for _, profile := range s.profiles() {
		s.writeProfile(&b, profile)
	}
	s.writeTargets(&b)
	s.writeRuns(&b)
	return b.String()
}

func writeRow(b *strings.Builder, cells ...string) {
	fmt.Fprintf(b, "| %s |\n", strings.Join(cells, " | "))
}

func writeTable(b *strings.Builder, heading string, columns ...string) {
	fmt.Fprintf(b, "\n## %s\n\n", heading)
	writeRow(b, columns...)
	b.WriteString(strings.Repeat("|---", len(columns)) + "|\n")
}

func (s *Set) writeProfile(b *strings.Builder, profile string) {
	proxies := s.proxies(profile)
	writeTable(b, "Profile "+profile, append([]string{"Figure"}, proxies...)...)
	for _, d := range descriptions {
		var cells []string
		for _, proxy := range proxies {
			cells = append(cells, s.cell(Key{profile, proxy, d.metric}))
		}
		if slices.Max(cells) != "" {
			writeRow(b, append([]string{d.title}, cells...)...)
		}
	}
}

func (s *Set) cell(key Key) string {
	f, ok := s.Get(key)
	if !ok {
		return ""
	}
	text := fmt.Sprintf("%s <sup>%d</sup>", f, f.Run)
	if versus := s.versusUpstream(f); versus != "" {
		text += " (" + versus + ")"
	}
	return text
}

// versusUpstream is the figure's ratio to upstream's best mode, where it has one.
func (s *Set) versusUpstream(f Figure) string {
	best, ok := s.bestUpstream(f.Profile, f.Metric)
	if !ok || best.Value <= 0 || f.GaveUp || isUpstream(f.Proxy) || !f.Metric.describe().ranked {
		return ""
	}
	return ratio(f, best)
}

func (s *Set) writeTargets(b *strings.Builder) {
	verdicts := s.verdicts()
	if len(verdicts) == 0 {
		return
	}
	writeTable(b, "Targets", "Figure", "Profile", "Proxy", "Target", "Measured", "Result")
	for _, v := range verdicts {
		writeRow(b, v.figure.Metric.describe().title, v.figure.Profile, v.figure.Proxy, v.goal, v.actual, v.outcome)
	}
}

func (s *Set) writeRuns(b *strings.Builder) {
	writeTable(b, "Runs", "Run", "Started", "Arguments", "Machine", "Other load", "Versions")
	for i, r := range s.Runs {
		if slices.ContainsFunc(s.Figures, func(f Figure) bool { return f.Run == i+1 }) {
			writeRow(b, fmt.Sprint(i+1), r.Started.UTC().Format(time.DateTime+" MST"),
				"`"+strings.Join(r.Args, " ")+" `",
				r.Machine, cores.format(r.Load), strings.Join(r.Versions, "; "))
		}
	}
}
