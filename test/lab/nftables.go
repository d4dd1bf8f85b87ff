package lab

import (
	"regexp"
	"slices"
	"strings"
)

// ProxyTable names a proxy's nftables table as nft does.
func ProxyTable(family Family) string {
	if family == IPv6 {
		return "ip6 kube-proxy"
	}
	return "ip kube-proxy"
}

var (
	nftObject = regexp.MustCompile(`(?ms)^\t(chain|set|map) (\S+) \{\n(.*?)^\t\}`)
	elements  = regexp.MustCompile(`(?s)elements = \{(.*)\}`)
)

// proxyTable reads a proxy's nftables table, if there is one, in the form of
// Rules. A set is a chain with "@" before its name, and its elements are sorted.
// Sets that packets fill read as empty.
func (n *Node) proxyTable(family Family) (rules Rules, err error) {
	listing, err := n.Run("nft", "--stateless", "list table "+ProxyTable(family))
	if err != nil && strings.Contains(err.Error(), "No such file or directory") {
		return nil, nil
	}
	for _, object := range nftObject.FindAllStringSubmatch(listing, -1) {
		name, lines := object[2], strings.Split(object[3], "\n")
		if object[1] != "chain" {
			name, lines = "@"+name, nil
			if list := elements.FindStringSubmatch(object[3]); list != nil && !strings.Contains(object[3], "timeout") {
				lines = strings.Split(list[1], ",")
			}
		}
		for i := range lines {
			lines[i] = strings.TrimSpace(lines[i])
		}
		if object[1] != "chain" {
			slices.Sort(lines)
		}
		rules = append(rules, ":"+name+" -")
		for _, line := range lines {
			if line != "" {
				rules = append(rules, "-A "+name+" "+line)
			}
		}
	}
	return rules, err
}
