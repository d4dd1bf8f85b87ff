package main

import (
	"fmt"
	"io"
	"os"
	"sync"
	"time"

	"golang.org/x/term"

	"github.com/sluice/sluice/internal/ask/fleet"
)

const (
	redrawPeriod = 100 * time.Millisecond
	eraseLine    = "\r\x1b[K"
)

func isTerminal(w io.Writer) bool {
	file, ok := w.(*os.File)
	return ok && term.IsTerminal(int(file.Fd())) && os.Getenv("TERM") != "dumb"
}

// showProgress keeps a line on w up to date, if that is a terminal, until stop
// erases it.
func (c *cluster) showProgress(w io.Writer, verb string) (stop func()) {
	if !isTerminal(w) {
		return func() {}
	}
	var mu sync.Mutex
	var done, total int
	c.options.OnProgress = func(d, t int) {
		mu.Lock()
		defer mu.Unlock()
		done, total = max(done, d), t
	}
	draw := func() {
		mu.Lock()
		defer mu.Unlock()
		if total == 0 {
			fmt.Fprint(w, eraseLine+"Listing the nodes")
		} else {
			fmt.Fprintf(w, eraseLine+"%d of %d nodes have %s", done, total, verb)
		}
	}

	stopped, ticker := make(chan struct{}), time.NewTicker(redrawPeriod)
	var drawing sync.WaitGroup
	drawing.Go(func() {
		for {
			select {
			case <-stopped:
				return
			case <-ticker.C:
				draw()
			}
		}
	})
	return func() {
		ticker.Stop()
		close(stopped)
		drawing.Wait()
		fmt.Fprint(w, eraseLine)
	}
}

// withProgress connects and runs ask, with progress on a terminal meanwhile.
func withProgress[Result any](
	c *cluster, w io.Writer, verb string, ask func(*fleet.Client) (Result, error),
) (result Result, err error) {
	defer c.showProgress(w, verb)()
	client, err := c.connect()
	if err != nil {
		return result, err
	}
	return ask(client)
}
