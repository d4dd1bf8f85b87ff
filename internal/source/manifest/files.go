package manifest

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/sluice/sluice/internal/source/textfile"
)

// snapshot is the version of each manifest file, found without reading it.
type snapshot map[string]fs.FileInfo

// takeSnapshot has path itself or, for a folder, its manifests. Hidden files
// are left out, which covers editors' temporary files and the inner folders of
// a mounted ConfigMap.
func takeSnapshot(path string) (snapshot, error) {
	info, err := os.Stat(path)
	if err != nil {
		return nil, fileError(path, err)
	} else if !info.IsDir() {
		return snapshot{path: info}, nil
	}
	entries, err := os.ReadDir(path)
	if err != nil {
		return nil, fileError(path, err)
	}
	files := snapshot{}
	for _, entry := range entries {
		extension := strings.ToLower(filepath.Ext(entry.Name()))
		if strings.HasPrefix(entry.Name(), ".") || !slices.Contains([]string{".yaml", ".yml", ".json"}, extension) {
			continue
		}
		name := filepath.Join(path, entry.Name())
		switch info, err := os.Stat(name); {
		case errors.Is(err, fs.ErrNotExist): // A link to a key that has left its ConfigMap.
		case err != nil:
			return nil, fileError(name, err)
		case info.Mode().IsRegular():
			files[name] = info
		}
	}
	return files, nil
}

func (s snapshot) names() []string { return slices.Sorted(maps.Keys(s)) }

// fileError puts the name first, and then the line if there is one, as in every error of this package.
func fileError(name string, err error) error {
	if fault, ok := errors.AsType[textfile.Error](err); ok {
		return fmt.Errorf("%s:%d: %.1000s", name, fault.Line, fault.Cause)
	} else if pathErr, ok := errors.AsType[*fs.PathError](err); ok {
		err = pathErr.Err
	}
	return fmt.Errorf("%s: %w", name, err)
}

func readFile(path string, stdin io.Reader) (textfile.Text, error) {
	if path == Stdin {
		return textfile.Read(stdin, fileLimit.Bytes)
	}
	file, err := os.Open(path)
	if err != nil {
		return textfile.Text{}, err
	}
	defer file.Close()
	if info, err := file.Stat(); err == nil && info.Size() > int64(fileLimit.Bytes) {
		return textfile.Text{}, textfile.ErrTooLarge
	}
	return textfile.Read(file, fileLimit.Bytes)
}
