package manifest

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/text/encoding/unicode"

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

// fileError puts the name first, as in every other error of this package.
func fileError(name string, err error) error {
	if pathErr, ok := errors.AsType[*fs.PathError](err); ok {
		err = pathErr.Err
	}
	return fmt.Errorf("%s: %w", name, err)
}

// lineEnds all become a line feed. The last is what concatenated files leave.
var lineEnds = []string{"\r\n", "\r", "\n\uFEFF"}

// readFile returns a whole file as one piece.
func readFile(path string, stdin io.Reader) (whole piece, err error) {
	whole = piece{file: path, line: 1}
	if path == Stdin {
		whole.file = "<stdin>"
		whole.text, err = readText(stdin)
	} else {
		whole.text, err = readPath(path)
	}
	if errors.Is(err, textfile.ErrTooLarge) {
		err = errHeavyFile
	}
	if err != nil {
		return whole, fileError(whole.file, err)
	}
	for _, end := range lineEnds {
		if bytes.Contains(whole.text, []byte(end)) {
			whole.text = bytes.ReplaceAll(whole.text, []byte(end), newline)
		}
	}
	if i := slices.IndexFunc(whole.text, func(b byte) bool { return b < ' ' && b != '\n' && b != '\t' }); i >= 0 {
		return whole, whole.errorAtOffset(i, fmt.Sprintf("control character %q; this is not plain YAML or JSON text", whole.text[i]))
	}
	return whole, nil
}

func readPath(path string) ([]byte, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	if info, err := file.Stat(); err == nil && info.Size() > int64(fileLimit.bytes) {
		return nil, errHeavyFile
	}
	return readText(file)
}

// readText knows UTF-16 without a mark by its first character, which is always ASCII.
func readText(file io.Reader) ([]byte, error) {
	buffered, unmarked := bufio.NewReaderSize(file, 64<<10), unicode.UTF8
	if start, _ := buffered.Peek(2); len(start) == 2 && (start[0] == 0) != (start[1] == 0) {
		unmarked = unicode.UTF16(start[1] == 0, unicode.IgnoreBOM) // True is little-endian.
	}
	return textfile.Read(buffered, unmarked, fileLimit.bytes)
}
