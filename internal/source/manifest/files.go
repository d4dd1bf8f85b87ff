package manifest

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"unicode/utf8"

	"golang.org/x/text/encoding/unicode"
)

// maxFileSize is several times a dump of a 5,000-node cluster in indented JSON.
const maxFileSize = 512 << 20

var errTooLarge = fmt.Errorf("larger than the limit of %d MiB for one file; split it into several", maxFileSize>>20)

// expand returns path itself or, for a folder, its manifests in name order.
// Hidden files are left out, which covers editors' temporary files and the
// inner folders of a mounted ConfigMap.
func expand(path string) ([]string, error) {
	if path == Stdin {
		return []string{path}, nil
	}
	info, err := os.Stat(path)
	if err != nil {
		return nil, fileError(path, err)
	}
	if !info.IsDir() {
		return []string{path}, nil
	}
	entries, err := os.ReadDir(path)
	if err != nil {
		return nil, fileError(path, err)
	}
	var names []string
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
			names = append(names, name)
		}
	}
	return names, nil
}

// fileError puts the name first, as in every other error of this package.
func fileError(name string, err error) error {
	if pathErr, ok := errors.AsType[*fs.PathError](err); ok {
		err = pathErr.Err
	}
	return fmt.Errorf("%s: %w", name, err)
}

// readFile returns a file's name for messages, and its content.
func readFile(path string, stdin io.Reader) (name string, data []byte, err error) {
	name = path
	if path == Stdin {
		name = "<stdin>"
		data, err = readLimited(stdin, 0)
	} else {
		data, err = readPath(path)
	}
	if err != nil {
		return name, nil, fileError(name, err)
	}
	return name, data, nil
}

func readPath(path string) ([]byte, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil {
		return nil, err
	}
	return readLimited(file, info.Size())
}

// readLimited reads r, whose size is known or else 0.
func readLimited(r io.Reader, size int64) (data []byte, err error) {
	if size > maxFileSize {
		return nil, errTooLarge
	}
	r = io.LimitReader(r, maxFileSize+1)
	if size == 0 {
		data, err = io.ReadAll(r)
	} else {
		buffer := bytes.NewBuffer(make([]byte, 0, size+bytes.MinRead))
		_, err = buffer.ReadFrom(r)
		data = buffer.Bytes()
	}
	if len(data) > maxFileSize {
		return nil, errTooLarge
	}
	return data, err
}

const byteOrderMark = "\uFEFF"

// normalize turns a file into UTF-8 with plain line feeds.
func normalize(name string, data []byte) (piece, error) {
	data, err := fromUTF16(data)
	if err != nil {
		return piece{}, fileError(name, err)
	}
	if !utf8.Valid(data) {
		// Every field that matters is ASCII, so a comment in a legacy encoding
		// need not fail the file.
		data = bytes.ToValidUTF8(data, []byte("\uFFFD"))
	}
	data = bytes.TrimPrefix(data, []byte(byteOrderMark))
	// The last is what concatenated files leave.
	for _, lineEnd := range []string{"\r\n", "\r", "\n" + byteOrderMark} {
		if bytes.Contains(data, []byte(lineEnd)) {
			data = bytes.ReplaceAll(data, []byte(lineEnd), []byte("\n"))
		}
	}
	whole := piece{file: name, line: 1, text: data}
	if i := slices.IndexFunc(data, func(b byte) bool { return b < ' ' && b != '\n' && b != '\t' }); i >= 0 {
		return piece{}, whole.errorAtOffset(i, fmt.Sprintf("control character %q; this is not plain YAML or JSON text", data[i]))
	}
	return whole, nil
}

// fromUTF16 decodes what a redirect in Windows PowerShell saves. Without a
// byte order mark, the first character gives it away: it is always ASCII.
func fromUTF16(data []byte) ([]byte, error) {
	var order unicode.Endianness
	switch {
	case len(data) < 2:
		return data, nil
	case data[0] == 0xFF && data[1] == 0xFE, data[0] != 0 && data[1] == 0:
		order = unicode.LittleEndian
	case data[0] == 0xFE && data[1] == 0xFF, data[0] == 0 && data[1] != 0:
		order = unicode.BigEndian
	default:
		return data, nil
	}
	return unicode.UTF16(order, unicode.IgnoreBOM).NewDecoder().Bytes(data)
}
