package main

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"

	"github.com/spf13/cobra"

	"github.com/sluice/sluice/internal/ask/cli"
	"github.com/sluice/sluice/internal/ask/fleet"
	"github.com/sluice/sluice/internal/ask/result"
	"github.com/sluice/sluice/internal/ask/text"
	"github.com/sluice/sluice/pkg/report"
)

// trace adds the endpoints' pods and nodes to the node's answer. The node's messages
// pass at once, since they tell when the client may begin.
func (r *remoteRun) trace(cmd *cobra.Command, client *fleet.Client, pod fleet.Pod, args []string) error {
	l, err := layoutOf(args)
	if err != nil { // The node has the help, and the better message.
		return r.exec(cmd, pod, args)
	}
	var out bytes.Buffer
	exit := r.kubectlExec(cmd.Context(), pod, append(args, "--output=json"), nil, &out, cmd.ErrOrStderr())
	if status, ran := errors.AsType[cli.ExitError](exit); exit != nil && (!ran || status.Code != cli.ExitBadAnswer) {
		return exit
	}
	var trace result.Trace
	if err := json.Unmarshal(out.Bytes(), &trace); err != nil {
		return fmt.Errorf("%w to trace in pod %s, whose sluice may be too old: %w", fleet.ErrCluster, pod, err)
	}
	places := map[string]map[netip.Addr]report.Place{}
	for i, o := range trace.Outcomes {
		if _, asked := places[o.Service]; !asked && o.Service != "" {
			places[o.Service], err = client.Places(cmd.Context(), o.Service)
			if err != nil {
				trace.Notes = append(trace.Notes, fmt.Sprint("cannot name the endpoints' pods: ", err))
			}
		}
		trace.Outcomes[i].Place = places[o.Service][o.Endpoint.Addr()]
	}
	return cmp.Or(l.output.Print(cmd, trace, func(p *text.Printer) { p.Trace(trace) }), exit)
}
