package admin

import (
	"bufio"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"net/http"
	"net/url"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/sluice/sluice/pkg/report"
)

// ErrUnreachable marks errors that mean that no daemon answered.
var ErrUnreachable = errors.New("cannot reach the daemon")

// ErrNotReady marks errors that mean that the daemon does not know the Services yet.
var ErrNotReady = errors.New("the daemon cannot answer yet")

// Client asks the daemon at a socket.
type Client struct {
	Socket string
}

// Status returns the daemon's state.
func (c Client) Status(ctx context.Context) (report.Status, error) {
	return get[report.Status](ctx, c.Socket, "/status")
}

// Explain asks what happens to a connection.
func (c Client) Explain(ctx context.Context, q report.Query) (report.Explanation, error) {
	params := url.Values{"target": {q.Target}}
	if q.From.IsValid() {
		params.Set("from", q.From.String())
	}
	return get[report.Explanation](ctx, c.Socket, "/explain?"+params.Encode())
}

// ServiceNames returns namespace/name of every Service.
func (c Client) ServiceNames(ctx context.Context) ([]string, error) {
	return get[[]string](ctx, c.Socket, "/services")
}

// Owners returns each frontend that has rules, with its Service.
func (c Client) Owners(ctx context.Context) ([]report.Owner, error) {
	return get[[]report.Owner](ctx, c.Socket, "/owners")
}

// exchange sends one request on a connection of its own. An http.Transport would
// report some hang-ups with an error that cannot be told from others.
func exchange(ctx context.Context, socket, path string) (status int, body []byte, err error) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://sluice"+path, nil)
	if err != nil {
		return 0, nil, err
	}
	conn, err := new(net.Dialer).DialContext(ctx, "unix", socket)
	if err != nil {
		return 0, nil, err
	}
	defer func() {
		if err != nil {
			err = cmp.Or(ctx.Err(), err)
		}
	}()
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	if err := req.Write(conn); err != nil {
		return 0, nil, err
	}
	resp, err := http.ReadResponse(bufio.NewReader(conn), req)
	if err != nil {
		return 0, nil, err
	}
	defer resp.Body.Close()
	body, err = io.ReadAll(resp.Body)
	return resp.StatusCode, body, err
}

func get[T any](ctx context.Context, socket, path string) (value T, err error) {
	status, body, err := exchange(ctx, socket, path)
	if err != nil {
		return value, fmt.Errorf("%w at %s: %s", ErrUnreachable, socket, diagnose(err))
	}
	if status != http.StatusOK {
		message := strings.TrimSpace(string(body))
		if status == http.StatusServiceUnavailable {
			return value, fmt.Errorf("%w%s", ErrNotReady, strings.TrimPrefix(message, ErrNotReady.Error()))
		}
		return value, errors.New(message)
	}
	if err := json.Unmarshal(body, &value); err != nil {
		return value, fmt.Errorf("unreadable answer from %s: %w", socket, err)
	}
	return value, nil
}

// diagnose turns a transport error into what the operator can do about it.
func diagnose(err error) string {
	var netErr net.Error
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return "no such socket; run this where Sluice runs (kubectl exec into its pod), or set --admin-socket"
	case errors.Is(err, unix.ECONNREFUSED):
		return "Sluice is not running"
	case errors.Is(err, fs.ErrPermission):
		return "permission denied; run this as root"
	case errors.Is(err, io.ErrUnexpectedEOF), errors.Is(err, unix.ECONNRESET), errors.Is(err, unix.EPIPE):
		return "it hung up; it is stopping, or this is not the user that it runs as"
	case errors.As(err, &netErr) && netErr.Timeout():
		return "no answer in time"
	}
	return err.Error()
}
