package compare

import (
	"os"
	"strings"
	"testing"
)

func TestEveryNodeRowIsInTheManual(t *testing.T) {
	page, err := os.ReadFile("../../../docs/differences.md")
	if err != nil {
		t.Fatal(err)
	}
	for _, row := range nodeRows {
		if !strings.Contains(string(page), "\n| "+row.area+" |") {
			t.Errorf("docs/differences.md has no row %q", row.area)
		}
	}
}
