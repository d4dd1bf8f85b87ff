// Traffic is the workload of the kind test, both server and client.
//
//	traffic serve
//	traffic send [options] {tcp,udp,stream,dns,http}://ADDRESS:PORT...
//
// The server answers each request with its host name and the client's address
// as it sees it. The client prints one line per request, "TARGET ok NAME
// ADDRESS" or "TARGET lost REASON", and never retries.
package main

import (
	"errors"
	"log"
	"os"
)

func main() {
	err := errors.New("usage: traffic serve | traffic send [options] TARGET")
	switch args := os.Args[1:]; {
	case len(args) == 1 && args[0] == "serve":
		err = serve()
	case len(args) > 1 && args[0] == "send":
		err = send(args[1:])
	}
	if err != nil {
		log.Fatal(err)
	}
}
