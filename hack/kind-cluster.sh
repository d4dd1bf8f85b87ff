#!/usr/bin/env bash
# Creates the kind cluster on the current Docker engine, runs test/kind against
# it, and deletes it. hack/e2e-kind.sh sets up the environment.
set -euo pipefail

export KIND_CLUSTER_NAME=sluice-e2e-$$ KUBECONFIG=$WORK/kubeconfig KUBECACHEDIR=$WORK/kubectl
export SLUICE_IMAGE=sluice:$KIND_CLUSTER_NAME TRAFFIC_IMAGE=sluice-traffic:$KIND_CLUSTER_NAME

step() { echo "--- $1 (at ${SECONDS}s)"; }

# keep says how to reach the cluster. The offline one ends with this script, which therefore waits.
keep() {
	if [ -z "${KIND_OFFLINE:-}" ]; then
		echo "The cluster stays. Reach it after: kind export kubeconfig --name $KIND_CLUSTER_NAME"
		echo "Delete it with: kind delete cluster --name $KIND_CLUSTER_NAME"
		return
	fi
	echo "The cluster stays until Ctrl-C, or for 8 hours. In another terminal, as root:"
	echo "  nsenter --net --target \$(pgrep -f 'dockerd.*$WORK') env KUBECONFIG=$KUBECONFIG PATH='$PATH' bash --norc"
	sleep 8h
}

clean_up() {
	docker ps --all --quiet --filter "label=$KIND_CLUSTER_NAME" | xargs -r docker rm --force >/dev/null
	[ -z "${KEEP:-}" ] || { keep; return; }
	kind delete cluster
	docker rmi --force "$SLUICE_IMAGE" "$TRAFFIC_IMAGE" >/dev/null 2>&1
}

# Stands in for kindnet: each node routes to the pods of the others.
connect_pods() {
	local nodes name address cidr peer
	kubectl wait nodes --all --for=jsonpath='{.spec.podCIDR}' --timeout=3m >/dev/null
	nodes=$(kubectl get nodes --no-headers -o \
		'custom-columns=:.metadata.name,:.status.addresses[?(@.type=="InternalIP")].address,:.spec.podCIDR')
	while read -r name address cidr; do
		# Written in place: containerd 1.6 misses a file that is moved there.
		docker exec -i "$name" sh -c 'mkdir -p /etc/cni/net.d && cat >/etc/cni/net.d/10-pods.conflist' <<-END
			{"cniVersion": "0.3.1", "name": "pods", "plugins": [{"type": "ptp",
			 "ipam": {"type": "host-local", "subnet": "$cidr", "routes": [{"dst": "0.0.0.0/0"}]}}]}
		END
		for peer in $(kind get nodes); do
			[ "$peer" = "$name" ] || docker exec "$peer" ip route add "$cidr" via "$address"
		done
	done <<<"$nodes"
}

build_images() {
	BUILDKIT_PROGRESS=quiet make --silent image IMAGE="$SLUICE_IMAGE" ARCH="$(go env GOARCH)" BASE="${BASE:-}"
	tar -C "$WORK/traffic" -c traffic | docker import - "$TRAFFIC_IMAGE" >/dev/null
}

trap clean_up EXIT
cp cluster/kind.yaml "$WORK/kind.yaml"
if [ -n "${KIND_OFFLINE:-}" ]; then
	step "Building the node image"
	hack/kind-images.sh
	cat test/kind/offline/kind.yaml >>"$WORK/kind.yaml"
fi

step "Creating the cluster, and building Sluice's image"
build_images &
building=$!
kind create cluster --config "$WORK/kind.yaml" --image "$NODE_IMAGE"
[ -z "${KIND_OFFLINE:-}" ] || connect_pods
wait "$building"

step "Loading the images"
docker image ls "$SLUICE_IMAGE"
kind load docker-image "$SLUICE_IMAGE" "$TRAFFIC_IMAGE"
kubectl wait nodes --all --for=condition=Ready --timeout=3m

step "Testing"
(cd test/kind && "$WORK/kind.test" -test.v -test.parallel=4 -test.timeout=20m "$@")
step "Passed"
