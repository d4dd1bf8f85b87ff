// Package results keeps measured figures, judges them against Sluice's
// targets, and writes them as JSON, Markdown and SVG.
package results

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"
)

// The proxies that the targets speak of.
const (
	SluiceNFT        = "sluice-nft"
	SluiceLegacy     = "sluice-legacy"
	SluiceNFTables   = "sluice-nftables"
	UpstreamLegacy   = "upstream-legacy"
	UpstreamNFT      = "upstream-nft"
	UpstreamNFTables = "upstream-nftables"
)

const jsonFile = "results.json"

// Run is one invocation of the harness.
type Run struct {
	Started  time.Time         `json:"started"`
	Args     []string          `json:"args"`
	Settings map[string]string `json:"settings"`
	Machine  string            `json:"machine"`
	Versions []string          `json:"versions"`
	// Load is the number of cores that other programs kept busy just before the run.
	Load float64 `json:"load"`
}

// Key says what a figure measures.
type Key struct {
	Profile string `json:"profile"`
	Proxy   string `json:"proxy"`
	Metric  Metric `json:"metric"`
}

// Figure is one result.
type Figure struct {
	Key
	Unit Unit `json:"unit"`
	// Value is the median of Samples, or the time waited if GaveUp.
	Value   float64   `json:"value"`
	Samples []float64 `json:"samples,omitempty"`
	GaveUp  bool      `json:"gaveUp,omitempty"`
	Run     int       `json:"run"` // Counts from 1.
}

// Measured is the figure for one or more samples.
func Measured(key Key, samples ...float64) Figure {
	return Figure{Key: key, Unit: key.Metric.describe().unit, Value: Median(samples), Samples: samples}
}

// GaveUp is the figure for a proxy that was not done in time.
func GaveUp(key Key, after time.Duration) Figure {
	return Figure{Key: key, Unit: seconds, Value: after.Seconds(), GaveUp: true}
}

// String is the value with its unit.
func (f Figure) String() string {
	if f.GaveUp {
		return "gave up after " + f.Unit.format(f.Value)
	}
	return f.Unit.format(f.Value)
}

// Line describes the figure in a line of progress.
func (f Figure) Line() string {
	line := fmt.Sprintf("%s: %s", f.Metric.describe().title, f)
	if len(f.Samples) > 1 {
		line += fmt.Sprintf(" (%d samples, %s to %s)", len(f.Samples), f.Unit.format(slices.Min(f.Samples)),
			f.Unit.format(slices.Max(f.Samples)))
	}
	return line
}

// Set is the newest figure for each key, over any number of runs.
type Set struct {
	Runs    []Run    `json:"runs"`
	Figures []Figure `json:"figures"`
}

// Load reads the set in an output folder. A folder without one gives an empty set.
func Load(dir string) (*Set, error) {
	path := filepath.Join(dir, jsonFile)
	data, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return &Set{}, nil
	} else if err != nil {
		return nil, err
	}
	s := &Set{}
	if err := json.Unmarshal(data, s); err != nil {
		return nil, fmt.Errorf("read earlier results from %s: %w", path, err)
	}
	return s, nil
}

// Add files a figure under the last of Runs, in place of any with the same key.
func (s *Set) Add(f Figure) {
	f.Run = len(s.Runs)
	s.Figures = append(slices.DeleteFunc(s.Figures, func(old Figure) bool { return old.Key == f.Key }), f)
}

// Get finds a figure.
func (s *Set) Get(key Key) (Figure, bool) {
	if i := slices.IndexFunc(s.Figures, func(f Figure) bool { return f.Key == key }); i >= 0 {
		return s.Figures[i], true
	}
	return Figure{}, false
}

// Save writes the JSON, the report and the charts into dir.
func (s *Set) Save(dir string) error {
	data, err := json.MarshalIndent(s, "", " ")
	if err != nil {
		return err
	}
	files := s.charts()
	files["report.md"] = s.markdown()
	files[jsonFile] = string(data) + "\n"
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return err
	}
	for name, content := range files {
		// By rename, so that an interrupted run keeps the earlier ones' figures.
		path := filepath.Join(dir, name)
		if err := os.WriteFile(path+".new", []byte(content), 0o644); err != nil {
			return err
		}
		if err := os.Rename(path+".new", path); err != nil {
			return err
		}
	}
	return nil
}

func isUpstream(proxy string) bool { return strings.HasPrefix(proxy, "upstream-") }

// bestUpstream is the lowest figure of the upstream modes that did not give up.
func (s *Set) bestUpstream(profile string, metric Metric) (best Figure, found bool) {
	for _, f := range s.Figures {
		if f.Profile == profile && f.Metric == metric && isUpstream(f.Proxy) && !f.GaveUp &&
			(!found || f.Value < best.Value) {
			best, found = f, true
		}
	}
	return best, found
}

// profiles lists the measured profiles, by number of Services.
func (s *Set) profiles() []string {
	var names []string
	for _, f := range s.Figures {
		names = append(names, f.Profile)
	}
	digits := func(name string) int { return strings.IndexAny(name, "x:") }
	slices.SortFunc(names, func(a, b string) int { return cmp.Or(digits(a)-digits(b), cmp.Compare(a, b)) })
	return slices.Compact(names)
}

// proxies lists those measured on a profile, in the order of their names.
func (s *Set) proxies(profile string) []string {
	var names []string
	for _, f := range s.Figures {
		if f.Profile == profile {
			names = append(names, f.Proxy)
		}
	}
	slices.Sort(names)
	return slices.Compact(names)
}
