#!/usr/bin/env bash
# Builds BASE and NODE_IMAGE with no registry, from the output of
# hack/kind-download.sh and the Kubernetes binaries on PATH.
set -euo pipefail

# add_programs DIR PROGRAM... links programs into a tree for import_image.
add_programs() {
	local bin=$1/usr/local/bin program
	shift
	mkdir -p "$bin"
	for program; do ln -s "$(command -v "$program")" "$bin/"; done
}

# import_image NAME TAR DIR [OPTION...] makes an image of TAR with the files in DIR added.
import_image() {
	local name=$1 tar=$WORK/image.tar
	cp "$2" "$tar"
	(cd "$3" && find . ! -type d | tar --append --file "$tar" --dereference --owner=0 --group=0 --files-from -)
	shift 3
	docker import --change 'ENV PATH=/usr/local/bin:/usr/sbin:/usr/bin' "$@" - "$name" <"$tar" >/dev/null
	rm "$tar"
}

docker import - "$BASE" <"$DOWNLOADS/base.tar" >/dev/null

# One image serves as all of kubeadm's, so that a node unpacks only one.
pods=system-pods:offline
add_programs "$WORK/pods" kube-{apiserver,controller-manager,scheduler,proxy} "$DOWNLOADS/etcd/usr/bin/etcd"
import_image "$pods" "$DOWNLOADS/base.tar" "$WORK/pods" --change 'CMD ["sleep", "infinity"]'
mapfile -t names < <(kubeadm config images list --kubernetes-version "$KUBERNETES_VERSION" 2>&1 |
	grep -E '/(kube-[a-z-]+|pause|etcd):' | sed 's/etcd:.*/etcd:3.4.23-0/')
for name in "${names[@]}"; do docker tag "$pods" "$name"; done

cp -R test/kind/offline/node "$WORK/node"
add_programs "$WORK/node" kubeadm kubelet kubectl
printf %s "$KUBERNETES_VERSION" >"$WORK/node/kind/version"
docker save "$pods" "${names[@]}" >"$WORK/node/kind/images.tar"
import_image "$NODE_IMAGE" "$DOWNLOADS/node.tar" "$WORK/node" --change 'ENV container=docker' \
	--change 'STOPSIGNAL SIGRTMIN+3' --change 'ENTRYPOINT ["/usr/local/bin/entrypoint"]'
