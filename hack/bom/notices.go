package main

import (
	"bytes"
	"debug/buildinfo"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path"
	"regexp"
	"strings"
)

// module is a linked module, with the folder of its source.
type module struct {
	path, version, dir string
}

// linkedModules returns the standard library, and then the binary's modules.
func linkedModules(info *buildinfo.BuildInfo) ([]module, error) {
	root, err := goLines("env", "GOROOT")
	if err != nil {
		return nil, err
	}
	query := []string{"list", "-m", "-f", "{{.Dir}}"}
	for _, dep := range info.Deps {
		query = append(query, dep.Path)
	}
	dirs, err := goLines(query...)
	if err != nil {
		return nil, err
	}
	if len(dirs) != len(info.Deps) {
		return nil, fmt.Errorf("found the source of %d of the %d modules", len(dirs), len(info.Deps))
	}
	modules := []module{{standardLibrary, info.GoVersion, root[0]}}
	for i, dep := range info.Deps {
		if dep.Replace != nil {
			dep = dep.Replace
		}
		modules = append(modules, module{dep.Path, dep.Version, dirs[i]})
	}
	return modules, nil
}

const standardLibrary = "stdlib"

func goLines(args ...string) ([]string, error) {
	cmd := exec.Command("go", args...)
	cmd.Stderr = os.Stderr
	out, err := cmd.Output()
	if err != nil {
		return nil, fmt.Errorf("go %s: %w", args[0], err)
	}
	return strings.Split(strings.TrimSpace(string(out)), "\n"), nil
}

var legalName = regexp.MustCompile(`(?i)^(licen[cs]e|copying|notice|patents)([-._].*)?$`)

// legalFiles looks in the whole module, since a folder of borrowed code has its
// own licence. Go's tree has commands and tests too, so there only the top counts.
func (m module) legalFiles() (names []string, err error) {
	err = fs.WalkDir(os.DirFS(m.dir), ".", func(name string, entry fs.DirEntry, err error) error {
		switch {
		case err != nil:
			return err
		case entry.IsDir() && (entry.Name() == "testdata" || m.path == standardLibrary && name != "."):
			return fs.SkipDir
		case !entry.IsDir() && legalName.MatchString(entry.Name()) && path.Ext(name) != ".go":
			names = append(names, name)
		}
		return nil
	})
	if err == nil && len(names) == 0 {
		err = fmt.Errorf("%s has no licence file in %s", m.path, m.dir)
	}
	return names, err
}

func notices(program string, modules []module) ([]byte, error) {
	var text bytes.Buffer
	fmt.Fprintf(&text, "%s contains code of these Go modules, under the terms that follow each.\n", program)
	rule := strings.Repeat("=", 80)
	for _, m := range modules {
		names, err := m.legalFiles()
		if err != nil {
			return nil, err
		}
		for _, name := range names {
			terms, err := fs.ReadFile(os.DirFS(m.dir), name)
			if err != nil {
				return nil, err
			}
			fmt.Fprintf(&text, "\n%s\n%s %s: %s\n%[1]s\n\n%[5]s\n", rule, m.path, m.version, name,
				bytes.TrimRight(terms, "\n"))
		}
	}
	return text.Bytes(), nil
}
