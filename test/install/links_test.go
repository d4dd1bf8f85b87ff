package install

import (
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
)

var (
	codeBlock   = regexp.MustCompile("(?s)```.*?```")
	link        = regexp.MustCompile(`\]\(([^)]+)\)`)
	heading     = regexp.MustCompile(`(?m)^#+ (.*)`)
	punctuation = regexp.MustCompile(`[^\w -]`)
)

func TestLinksInTheSource(t *testing.T) { checkLinks(t, root) }

// checkLinks follows every relative link in the pages of dir and dir/docs, to its file and heading.
func checkLinks(t *testing.T, dir string) {
	top, err := filepath.Glob(filepath.Join(dir, "*.md"))
	must(t, err)
	docs, err := filepath.Glob(filepath.Join(dir, "docs", "*.md"))
	must(t, err)
	followed := 0
	for _, page := range slices.Concat(top, docs) {
		for _, match := range link.FindAllStringSubmatch(prose(t, page), -1) {
			if strings.Contains(match[1], "://") {
				continue
			}
			followed++
			file, anchor, _ := strings.Cut(match[1], "#")
			target := page
			if file != "" {
				target = filepath.Join(filepath.Dir(page), file)
			}
			if _, err := os.Stat(target); err != nil {
				t.Errorf("%s links to what is not there: %v", page, err)
			} else if anchor != "" && !slices.Contains(anchors(t, target), anchor) {
				t.Errorf("%s links to %s, which is no heading", page, match[1])
			}
		}
	}
	if followed == 0 {
		t.Errorf("found no link in %s", dir)
	}
}

// prose returns a page without its code blocks, whose comments look like headings.
func prose(t *testing.T, page string) string {
	text, err := os.ReadFile(page)
	must(t, err)
	return codeBlock.ReplaceAllString(string(text), "")
}

// anchors returns the names that GitHub gives to a page's headings.
func anchors(t *testing.T, page string) (names []string) {
	for _, match := range heading.FindAllStringSubmatch(prose(t, page), -1) {
		names = append(names, strings.ReplaceAll(punctuation.ReplaceAllString(strings.ToLower(match[1]), ""), " ", "-"))
	}
	return names
}
