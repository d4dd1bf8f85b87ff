package config

import (
	"flag"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/spf13/pflag"
)

var update = flag.Bool("update", false, "rewrite the reference in docs/configuration.md")

const (
	referencePath   = "../../docs/configuration.md"
	referenceMarker = "<!-- Generated from the flags by `go generate ./internal/config`: do not edit below. -->\n"
)

func code(text string) string {
	if text == "" {
		return ""
	}
	return "`" + text + "`"
}

func reference() string {
	var page strings.Builder
	groups := NewOptions().Groups()
	for _, group := range groups.Order {
		column, alias := "Key in the file", func(name string) string { return fileKeys[name] }
		if group == groupOwn {
			column, alias = "Variable", environmentName
		}
		fmt.Fprintf(&page, "\n### %s flags\n\n| Flag | %s | Default | Meaning |\n|---|---|---|---|\n",
			strings.ToUpper(group[:1])+group[1:], column)
		groups.FlagSets[group].VisitAll(func(f *pflag.Flag) {
			value := f.DefValue
			if slices.Contains([]string{"[]", "false"}, value) {
				value = ""
			}
			usage, _, _ := strings.Cut(f.Usage, " [$")
			fmt.Fprintf(&page, "| `--%s` | %s | %s | %s |\n", f.Name, code(alias(f.Name)), code(value),
				strings.ReplaceAll(usage, "|", `\|`))
		})
	}
	return page.String()
}

func TestReferenceIsCurrent(t *testing.T) {
	prose, tables, found := strings.Cut(readFileText(t, referencePath), referenceMarker)
	if !found {
		t.Fatalf("%s lacks the line %s", referencePath, referenceMarker)
	}
	if !*update {
		equal(t, "the reference is stale: run go generate ./internal/config", tables, reference())
	} else if err := os.WriteFile(referencePath, []byte(prose+referenceMarker+reference()), 0o644); err != nil {
		t.Fatal(err)
	}
}
