package manifest

import (
	"bufio"
	"bytes"
	"encoding/json"
	"errors"
	"io"
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	utilyaml "k8s.io/apimachinery/pkg/util/yaml"

	"github.com/sluice/sluice/internal/source/textfile"
)

// largeList is the size from which a list is parsed item by item. The library
// takes a list whole, at many times the memory: see BenchmarkDump.
const largeList = 1 << 20

// piece is a part of a file that can be parsed by itself: a document, or an
// item of a large list.
type piece struct {
	textfile.Text
	file string
	// implied is the type of an item in a typed list, which names none itself.
	implied metav1.TypeMeta
}

type span struct{ start, end int }

// parse returns what the piece holds, which may be nothing.
func (p piece) parse() (values []value, err error) {
	documents, err := p.Parse()
	if err != nil {
		return nil, fileError(p.file, err)
	}
	for _, document := range documents {
		if len(document.Repeated) > 0 {
			fault := document.Repeated[0]
			fault.Cause = "invalid YAML: " + fault.Cause + ` (is a "---" missing between two objects?)`
			return nil, fileError(p.file, fault)
		}
		values = append(values, value{file: p.file, document: document, json: document.JSON, implied: p.implied})
	}
	return values, nil
}

// split cuts a file into pieces, so that each can be measured before it is parsed.
func split(whole piece) (pieces []piece, err error) {
	documents, err := whole.documents()
	if err != nil {
		return nil, err
	}
	for _, document := range documents {
		items, err := document.items()
		if err != nil {
			return nil, err
		} else if len(pieces)+len(items) > maxDocuments {
			return nil, fileError(whole.file, errManyDocuments)
		}
		pieces = append(pieces, items...)
	}
	return pieces, nil
}

// documents cuts a file into JSON values or, as kubectl does, YAML documents.
// It stops at one more than maxDocuments.
func (p piece) documents() (documents []piece, err error) {
	if json.Valid(p.Bytes) {
		return []piece{p}, nil // The decoder would copy it twice.
	}
	decoder := json.NewDecoder(bytes.NewReader(p.Bytes))
	spans := jsonValues(decoder)
	if len(spans) > maxDocuments || len(bytes.TrimSpace(p.Bytes[decoder.InputOffset():])) == 0 {
		return p.cut(spans), nil
	} else if !bytes.Contains(p.Bytes, []byte("\n---")) {
		return []piece{p}, nil // The reader would only copy it.
	}
	reader := utilyaml.NewYAMLReader(bufio.NewReader(bytes.NewReader(p.Bytes)))
	for len(documents) <= maxDocuments {
		p.Bytes, err = reader.Read()
		if errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			cause := "the document that starts here ends badly: " + err.Error()
			return nil, fileError(p.file, textfile.Error{Line: p.FirstLine, Cause: cause})
		}
		documents = append(documents, p)
		p.FirstLine = p.LineAt(len(p.Bytes)) + 1 // The separator is not in the text.
	}
	return documents, nil
}

// jsonValues returns where the decoder's next values are, up to the end of the
// array that it is in, or to a syntax error.
func jsonValues(decoder *json.Decoder) (spans []span) {
	var raw json.RawMessage
	for len(spans) <= maxDocuments && decoder.More() && decoder.Decode(&raw) == nil {
		end := int(decoder.InputOffset())
		spans = append(spans, span{end - len(raw), end})
	}
	return spans
}

func (p piece) cut(spans []span) []piece {
	pieces := make([]piece, len(spans))
	counted := 0
	for i, s := range spans {
		p.FirstLine += bytes.Count(p.Bytes[counted:s.start], []byte("\n"))
		counted, pieces[i] = s.start, p
		pieces[i].Bytes = p.Bytes[s.start:s.end]
	}
	return pieces
}

// items cuts a large list into its items. Any other document stays in one piece.
func (p piece) items() ([]piece, error) {
	var spans []span
	if len(p.Bytes) >= largeList && json.Valid(p.Bytes) {
		spans = jsonItems(p.Bytes)
	} else if len(p.Bytes) >= largeList {
		spans = yamlItems(p.Bytes)
	}
	if len(spans) == 0 {
		return []piece{p}, nil
	} else if len(spans) > maxDocuments {
		return nil, fileError(p.file, errManyDocuments)
	}
	// The frame is the rest of the document, with blank lines in place of the items.
	frame, start, end := p, spans[0].start, spans[len(spans)-1].end
	blank := bytes.Repeat([]byte("\n"), p.LineAt(end)-p.LineAt(start))
	frame.Bytes = slices.Concat(p.Bytes[:start], blank, p.Bytes[end:])
	values, err := frame.parse()
	if len(values) != 1 {
		return []piece{p}, err
	} else if values[0].json[0] == '[' {
		return p.cut(spans), nil
	}
	h, err := values[0].header()
	if implied, isList := h.itemType(); isList && len(h.Items) <= len("null") {
		p.implied = implied
		return p.cut(spans), err
	}
	return []piece{p}, err
}

// jsonItems finds the elements of an array, or of an object's "items".
func jsonItems(valid []byte) []span {
	decoder := json.NewDecoder(bytes.NewReader(valid))
	token, _ := decoder.Token()
	for isObject := token == json.Delim('{'); isObject && decoder.More(); {
		if key, _ := decoder.Token(); key == "items" {
			token, _ = decoder.Token()
			break
		}
		_ = decoder.Decode(new(json.RawMessage))
	}
	if token != json.Delim('[') {
		return nil
	}
	return jsonValues(decoder)
}

// yamlItems finds the entries of a top-level "items" in block style. Each keeps
// its dash, and so is a sequence of one.
func yamlItems(text []byte) (spans []span) {
	inItems, itemIndent, offset := false, 0, 0
	for line := range bytes.Lines(text) {
		content := bytes.TrimSpace(line)
		indent := len(line) - len(bytes.TrimLeft(line, " "))
		isEntry := bytes.HasPrefix(content, []byte("- ")) || string(content) == "-"
		switch {
		case !inItems:
			inItems = indent == 0 && string(content) == "items:"
		case len(content) == 0 || content[0] == '#':
		case isEntry && len(spans) <= maxDocuments && (len(spans) == 0 || indent == itemIndent):
			spans, itemIndent = append(spans, span{start: offset}), indent
		case len(spans) == 0 || indent <= itemIndent:
			return spans
		}
		offset += len(line)
		if len(spans) > 0 {
			spans[len(spans)-1].end = offset
		}
	}
	return spans
}
