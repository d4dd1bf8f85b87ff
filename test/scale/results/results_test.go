package results

import (
	"encoding/xml"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"
)

func TestMedian(t *testing.T) {
	if odd, even := Median([]float64{9, 1, 2}), Median([]float64{9, 1, 2, 4}); odd != 2 || even != 3 {
		t.Errorf("got %v and %v, want 2 and 3", odd, even)
	}
}

func TestConcentration(t *testing.T) {
	r := rand.New(rand.NewPCG(1, 2))
	for used, want := range map[int]float64{5000: 1, 2500: 2} {
		var picks []int
		for range 200_000 {
			picks = append(picks, r.IntN(used))
		}
		if got := Concentration(picks, 500, 5000); math.Abs(got/want-1) > 0.03 {
			t.Errorf("with %d of 5000 in use: got %v, want %v", used, got, want)
		}
	}
}

// addRun does what an invocation of the harness does with its output folder.
func addRun(t *testing.T, dir string, figures ...Figure) {
	t.Helper()
	s, err := Load(dir)
	if err != nil {
		t.Fatal(err)
	}
	s.Runs = append(s.Runs, Run{})
	for _, f := range figures {
		s.Add(f)
	}
	if err := s.Save(dir); err != nil {
		t.Fatal(err)
	}
}

func read(t *testing.T, dir, name string) string {
	t.Helper()
	data, err := os.ReadFile(filepath.Join(dir, name))
	if err != nil {
		t.Fatal(err)
	}
	return string(data)
}

func TestReportMergesRunsAndJudgesTargets(t *testing.T) {
	dir := t.TempDir()
	key := func(proxy string, m Metric) Key { return Key{headlineProfile, proxy, m} }
	addRun(t, dir,
		Measured(key(UpstreamLegacy, Start), 17), Measured(key(UpstreamNFTables, Start), 40),
		GaveUp(key(UpstreamNFT, Start), 10*time.Second),
		Measured(key(SluiceNFT, Start), 99), Measured(key(SluiceLegacy, Start), 4),
		Measured(key(SluiceNFT, Add), 0.2), GaveUp(key(SluiceLegacy, LockRival), time.Minute),
		Measured(key(SluiceNFT, TakeoverFailed), 1), Measured(key(SluiceLegacy, TakeoverFailed), 0),
		Measured(key(UpstreamLegacy, Memory), 500e6), Measured(key(SluiceNFT, Memory), 1000e6))
	addRun(t, dir, Measured(key(SluiceNFT, Start), 9, 5, 1), Measured(Key{"1000x15", SluiceLegacy, Start}, 0.25))

	report := read(t, dir, "report.md")
	for _, want := range []string{
		"| 4.0 s <sup>1</sup> (4.2× faster) | 5.0 s <sup>2</sup> (3.4× faster†) | 17 s <sup>1</sup> | gave up after " +
			"10 s <sup>1</sup> | 40 s <sup>1</sup> |",
		"| sluice-nft | 2.5× faster than upstream's best | 5.0 s against 17 s: 3.4× faster† | met |",
		"| sluice-legacy | 5.0× faster than upstream's best | 4.0 s against 17 s: 4.2× faster | **missed** |",
		"| sluice-legacy | at most 10× its own at 1000x15 | 4.0 s against 250 ms: 16× slower† | **missed** |",
		"| 1000 MB against 500 MB: 2.0× more | **missed** |",
		"| 200 ms | no reference |",
		"| finishes | gave up after 60 s | **missed** |",
		"| sluice-nft | at most 0 | 1 | **missed** |",
		"| sluice-legacy | at most 0 | 0 | met |",
	} {
		if !strings.Contains(report, want) {
			t.Errorf("the report lacks %q:\n%s", want, report)
		}
	}

	var chart struct {
		Rects []struct {
			Width int `xml:"width,attr"`
		} `xml:"rect"`
	}
	if err := xml.Unmarshal([]byte(read(t, dir, "headline.svg")), &chart); err != nil {
		t.Fatal(err)
	}
	// The card, then the cold starts on one scale. Giving up draws no bar.
	for i, seconds := range []float64{4, 5, 17, 40} {
		if got, want := chart.Rects[1+i].Width, int(math.Round(seconds/40*barWidth)); got != want {
			t.Errorf("the bar for %v s is %d wide, want %d", seconds, got, want)
		}
	}
}

func TestLoadRefusesDamagedResults(t *testing.T) {
	dir := t.TempDir()
	if err := os.WriteFile(filepath.Join(dir, jsonFile), []byte(`{"runs": [`), 0o600); err != nil {
		t.Fatal(err)
	}
	if _, err := Load(dir); err == nil || !strings.Contains(err.Error(), jsonFile) {
		t.Errorf("got %v, want an error that names the file", err)
	}
}
