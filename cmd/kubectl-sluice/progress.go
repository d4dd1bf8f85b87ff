package main

import (
	"fmt"
	"io"

	"github.com/sluice/sluice/internal/ask/fleet"
	"github.com/sluice/sluice/internal/ask/text"
)

const eraseLine = "\r\x1b[K"

// withProgress connects and runs ask, with a line of progress meanwhile if w is a terminal.
func withProgress[Result any](
	c *cluster, w io.Writer, verb string, ask func(*fleet.Client) (Result, error),
) (result Result, err error) {
	if text.IsTerminal(w) {
		fmt.Fprint(w, eraseLine+"Listing the nodes")
		defer fmt.Fprint(w, eraseLine)
		c.options.OnProgress = func(done, total int) {
			fmt.Fprintf(w, eraseLine+"%d of %d nodes have %s", done, total, verb)
		}
	}
	client, err := c.connect()
	if err != nil {
		return result, err
	}
	return ask(client)
}
