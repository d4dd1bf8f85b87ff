package text

import "strings"

const labelWidth = 13

// sheet prints entries of a label and lines, and keeps long lists short.
type sheet struct {
	*Printer
	indent string
	// limit is the most rows of an entry; 0 shows all.
	limit int
}

// sheet returns one that shows limit rows of an entry, unless all is set.
func (p *Printer) sheet(indent string, limit int, all bool) sheet {
	if all {
		limit = 0
	}
	return sheet{p, indent, limit}
}

func (s sheet) label(label string) Span {
	return Dim("%s%-*s", s.indent, labelWidth-len(s.indent), label)
}

// line prints an entry of one line.
func (s sheet) line(label string, spans ...Span) {
	s.Line(append([]Span{s.label(label)}, spans...)...)
}

// rows prints an entry as a table, or nothing if there are no rows.
func (s sheet) rows(label string, rows [][]Span) {
	if s.limit > 0 && len(rows) > s.limit+1 {
		rows = append(rows[:s.limit:s.limit], []Span{More(len(rows) - s.limit)})
	}
	for _, line := range align(rows) {
		s.line(label, line...)
		label = ""
	}
}

// More ends a list that was cut short by n entries.
func More(n int) Span { return Dim("... and %s more (--all shows them)", number(n)) }

// mapRows makes a row of each item.
func mapRows[T any](items []T, row func(T) []Span) [][]Span {
	rows := make([][]Span, len(items))
	for i, item := range items {
		rows[i] = row(item)
	}
	return rows
}

// align pads the cells of rows into columns. A row's last cell may be of any
// length: it does not widen its column.
func align(rows [][]Span) [][]Span {
	widths := map[int]int{}
	for _, row := range rows {
		for i := 0; i < len(row)-1; i++ {
			widths[i] = max(widths[i], row[i].width())
		}
	}
	return mapRows(rows, func(row []Span) (line []Span) {
		for i, cell := range row {
			line = append(line, cell)
			if widths[i] > 0 {
				line = append(line, Span{text: strings.Repeat(" ", max(0, widths[i]-cell.width())+2)})
			}
		}
		return line
	})
}
