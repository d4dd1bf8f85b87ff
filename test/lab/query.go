package lab

import (
	"encoding/json"
	"errors"
)

// Query runs a command against a node's daemon and decodes its JSON. The exit
// code is no error here, as it may only restate the answer.
func Query[T any](proxy *Proxy, args ...string) (T, error) {
	var answer T
	out, runErr := proxy.Node.Run(proxy.Options.Binary, append(args, "-o", "json")...)
	if err := json.Unmarshal([]byte(out), &answer); err != nil {
		return answer, errors.Join(runErr, err)
	}
	return answer, nil
}
