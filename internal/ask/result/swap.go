package result

// Swap is what "kubectl sluice swap" prints.
type Swap struct {
	// DaemonSet is "namespace/name".
	DaemonSet string `json:"daemonSet"`
	// Proxy is where the nodes go: ProxySluice, or ProxyUpstream in an undo.
	Proxy  string `json:"proxy"`
	Image  string `json:"image"`
	DryRun bool   `json:"dryRun,omitempty"`
	// Batches is the plan, and Notes what to know before agreeing to it.
	Batches [][]string `json:"batches"`
	Notes   []string   `json:"notes,omitempty"`
	// Findings are those of the checks before the nodes' turns.
	Findings []Finding `json:"findings,omitempty"`
	// Moved nodes have the new proxy. PutBack ones were returned to kube-proxy after a failure.
	Moved   []string `json:"moved,omitempty"`
	PutBack []string `json:"putBack,omitempty"`
	// OnSluice counts those of the DaemonSet's Nodes that run Sluice in the end.
	OnSluice int `json:"onSluice"`
	Nodes    int `json:"nodes"`
	// Open says that the DaemonSet is left in mid-swap, with the strategy OnDelete.
	Open bool `json:"open"`
	// Failure says why it stopped, or in a dry run why it would.
	Failure string `json:"failure,omitempty"`
}

// Finding is something that a check saw before a swap.
type Finding struct {
	// Name is what --accept takes.
	Name    string   `json:"name"`
	Text    string   `json:"text"`
	Details []string `json:"details,omitempty"`
	// Stops says that it keeps the swap from going on.
	Stops bool     `json:"stops"`
	Nodes []string `json:"nodes,omitempty"`
}
