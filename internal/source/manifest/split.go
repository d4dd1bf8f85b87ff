package manifest

import (
	"bufio"
	"bytes"
	"encoding/json"
	"errors"
	"io"
	"regexp"
	"slices"

	utilyaml "k8s.io/apimachinery/pkg/util/yaml"
)

// largeList is the size from which a list is parsed item by item. The library
// takes a list whole, at many times the memory: see BenchmarkDump.
const largeList = 1 << 20

type span struct{ start, end int }

// documents cuts a file into JSON values or, if it is no JSON, YAML documents.
// It stops at one more than maxDocuments.
func (p piece) documents() (documents []piece, err error) {
	if p.isJSON = json.Valid(p.text); p.isJSON {
		return []piece{p}, nil
	}
	decoder := json.NewDecoder(bytes.NewReader(p.text))
	if spans := jsonValues(decoder); len(spans) > 0 && (len(spans) > maxDocuments || len(bytes.TrimSpace(p.text[decoder.InputOffset():])) == 0) {
		p.isJSON = true
		return p.cut(spans), nil
	}
	for _, p := range p.cut(yamlSections(p.text)) {
		if !bytes.Contains(p.text, []byte("\n---")) {
			documents = append(documents, p) // The reader would only copy it.
			continue
		}
		for reader := utilyaml.NewYAMLReader(bufio.NewReader(bytes.NewReader(p.text))); len(documents) <= maxDocuments; {
			if p.text, err = reader.Read(); errors.Is(err, io.EOF) {
				break
			} else if err != nil {
				return nil, p.errorAtLine(1, "the document that starts here ends badly: "+err.Error())
			}
			documents = append(documents, p)
			p.line += bytes.Count(p.text, newline) + 1 // The separator is not in the text.
		}
	}
	return documents, nil
}

// rareBoundary matches the ends of a document that the library's reader does not
// know: "...", a directive, and "---" with the next document on its line.
var rareBoundary = regexp.MustCompile(`\A(?:(\.\.\.)(?:\s|\z)|(%(?:YAML|TAG) .*)|(---[ \t]+)[^#\s])`)

// yamlSections returns what lies between those.
func yamlSections(text []byte) (spans []span) {
	start, offset := 0, 0
	for line := range bytes.Lines(text) {
		if len(spans) <= maxDocuments && (line[0] == '.' || line[0] == '%' || bytes.HasPrefix(line, []byte("---")) && len(line) > len("---\n")) {
			if match := rareBoundary.FindSubmatch(line); match != nil {
				spans, start = append(spans, span{start, offset}), offset+len(slices.Concat(match[1:]...))
			}
		}
		offset += len(line)
	}
	return append(spans, span{start, offset})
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
		p.line += bytes.Count(p.text[counted:s.start], newline)
		counted, pieces[i] = s.start, p
		pieces[i].text = p.text[s.start:s.end]
	}
	return pieces
}

// items cuts a large list into its items. Any other document stays in one piece.
func (p piece) items() ([]piece, error) {
	var spans []span
	if len(p.text) >= largeList && p.isJSON {
		spans = jsonItems(p.text)
	} else if len(p.text) >= largeList {
		spans = yamlItems(p.text)
	}
	if len(spans) == 0 {
		return []piece{p}, nil
	} else if len(spans) > maxDocuments {
		return p.cut(spans), nil // The caller refuses them.
	}
	// The rest of the document, with blank lines in place of the items.
	frame, start, end := p, spans[0].start, spans[len(spans)-1].end
	frame.text = slices.Concat(p.text[:start], bytes.Repeat(newline, bytes.Count(p.text[start:end], newline)), p.text[end:])
	v, err := frame.convert()
	if err != nil || v.json[0] == '[' {
		return p.cut(spans), err
	}
	h, err := v.header()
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
		if offset += len(line); len(spans) > 0 {
			spans[len(spans)-1].end = offset
		}
	}
	return spans
}
