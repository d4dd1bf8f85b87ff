#!/usr/bin/env bash
# Runs bin/sluice beside the programs that real clusters run. Run it through
# "make test-neighbours"; arguments go to each "go test".
#   PARTS     only these, of the functions part_* below, one after the other
#   RELEASES  only these releases of Kubernetes, in the parts kubernetes and kubernetes_ipvs
set -euo pipefail
cd "$(dirname "$0")/.."

KUBEBUILDER_ASSETS=$(hack/deps.sh iptables tools modules apiserver)
export KUBEBUILDER_ASSETS PATH=$KUBEBUILDER_ASSETS:$PATH:/usr/sbin:/sbin CGO_ENABLED=0
export SLUICE_TEST_PROXY=${SLUICE_TEST_PROXY:-$PWD/bin/sluice}
arguments=("$@")

# here PATTERN runs scenarios on this machine's kernel.
here() {
	go test -count=1 -timeout=25m -vet=off -tags neighbours ./test/e2e -parallel 6 -run "$1" "${arguments[@]}"
}

# guest PATTERN [PATH...] runs them on Linux 6.1, which has IPVS and "nft queue", with copies of those paths.
guest() {
	SLUICE_TEST_FILES=$(IFS=: && echo "${*:2}") \
		hack/guest.sh --api 6.1 -tags neighbours ./test/e2e -parallel 1 -run "$1" "${arguments[@]}"
}

cache=${XDG_CACHE_HOME:-$HOME/.cache}/sluice

oldest=1.25.3
read -ra releases <<<"${RELEASES:-1.33.4 1.31.4 1.29.4 $oldest}"

# The main scenarios, as patterns for the names of tests.
main='ClusterIP|ExternalFrontendsAlwaysMasquerade|Hairpin|SourceRanges|ExternalPolicyLocal|InternalPolicyLocal'
main+='|TerminatingEndpointsAreTheLastResort|ZoneHints|UDPFlowLeavesARemovedEndpoint|Affinity|EmptyServicesRefuse'
main+='|ServicesThatAreNotProxied|HealthCheckNodePort|TheNodesAddressesAreFollowed|TheStartIsAnEventOnTheNode'
main+='|ReleaseByDelete|ReleaseByADeleteInAWatchGap|TheIPVSModeLeavesMachinesTheirAddresses'

# with_release VERSION COMMAND... runs it with that API server and kube-proxy.
with_release() (
	echo "Kubernetes $1"
	export SLUICE_TEST_KUBERNETES=$1
	KUBEBUILDER_ASSETS=$(KUBEBUILDER_ASSETS='' hack/deps.sh apiserver)
	"${@:2}"
)

part_kubernetes() {
	hack/deps.sh debian
	for release in "${releases[@]}"; do
		with_release "$release" here "^TestNeighbourRelease|^Test($main)\$/^(nft|nftables)\$"
	done
}

part_kubernetes_ipvs() {
	for release in "${releases[@]}"; do
		with_release "$release" guest '^TestNeighbourRelease/ipvs/swap'
	done
}

part_drain() {
	local released
	released=$(hack/deps.sh released)/sluice-released
	with_release "$oldest" guest '^TestNeighbourRollbackInADrain' "$released"
}

part_daemons() {
	hack/deps.sh daemons
	here '^TestNeighbour(UFW|Docker|Keepalived)'
}

part_assumptions() {
	here '^TestNeighbourAssumptions'
}

part_admission() {
	hack/deps.sh helm kubectl >/dev/null
	here '^TestNeighbourPodSecurity'
}

part_plugins() {
	hack/neighbours-build.sh >/dev/null
	here '^TestNeighbour(CoreDNS|NodeLocalDNS|Flannel|MetalLB)'
}

part_policies() {
	hack/neighbours-build.sh kube-network-policies >/dev/null
	guest '^TestNeighbour.*NetworkPolicies' "$cache/neighbours/bin/kube-network-policies"
}

part_dns_ipvs() {
	hack/neighbours-build.sh coredns >/dev/null
	guest '^TestNeighbour(CoreDNS|NodeLocalDNS)/ipvs/swap' "$cache/neighbours/bin/coredns"
}

part_flannel_ipvs() {
	hack/neighbours-build.sh flannel >/dev/null
	guest '^TestNeighbourFlannel//ipvs/swap' "$cache/neighbours/bin/flannel"
}

part_metallb_ipvs() {
	hack/neighbours-build.sh speaker >/dev/null
	guest '^TestNeighbourMetalLB/ipvs/swap' "$cache"/neighbours/bin/{speaker,metallb-crds}
}

part_daemons_ipvs() {
	hack/deps.sh daemons
	for name in Keepalived Docker UFW; do # A guest has no room for all three.
		guest "^TestNeighbour$name/ipvs/swap" "$cache/debian/${name,,}"
	done
}

part_assumptions_ipvs() {
	guest '^TestNeighbourAssumptions/ipvs/swap'
}

# The swaps from IPVS that the default leaves out, since a guest is slow.
part_ipvs() {
	run {dns,flannel,metallb,daemons,assumptions}_ipvs
}

# What CI runs. It needs nothing that "make test" has not fetched.
part_short() {
	hack/deps.sh helm kubectl >/dev/null
	here '^TestNeighbourPodSecurity|^TestNeighbourAssumptions/^(iptables|ipvs)$/fresh'
}

# run PART... stops at the first that fails.
run() {
	local part start
	for part; do
		echo "--- Neighbours: $part"
		start=$SECONDS
		"part_$part"
		echo "--- Neighbours: $part took $((SECONDS - start)) s"
	done
}

if [ -n "${PARTS:-}" ]; then
	# shellcheck disable=SC2086 # the list is split on purpose
	run $PARTS
	exit
fi

# A guest uses one core, so its parts run beside the others. Everything is fetched before they part ways.
hack/deps.sh debian daemons helm kubectl released linux-6.1 >/dev/null
hack/neighbours-build.sh >/dev/null
for release in "${releases[@]}"; do
	with_release "$release" true >/dev/null
done
# The pipe carries nothing. Unlike "&", it lets Ctrl-C end both sides.
exec 3>&1
run policies drain kubernetes_ipvs >&3 | run kubernetes daemons assumptions admission plugins
