#!/usr/bin/env bash
# Runs a command beside a throw-away Docker engine. Both live in network, mount
# and PID namespaces of their own: there is no link out, and every container
# ends with the command. Fails if a global kernel setting changed meanwhile.
# Usage: hack/kind-engine.sh COMMAND...
set -euo pipefail

# The settings that Docker, the kubelet, systemd and kube-proxy like to write.
host_settings() {
	grep -sH . /proc/sys/vm/{overcommit_memory,panic_on_oom} \
		/proc/sys/kernel/{panic,panic_on_oops,pid_max,core_pattern,keys/root_max*} \
		/proc/sys/fs/{file-max,nr_open} /proc/sys/net/ipv4/{ip_forward,conf/all/route_localnet} \
		/proc/sys/net/netfilter/nf_conntrack_{max,buckets} || true
}

remove_traces() {
	find /sys/fs/cgroup -depth -type d -path "*/$CGROUP*" -delete || true
	# kind mounts /lib/modules, which Docker creates if it is missing.
	[ -n "$had_modules" ] || rmdir /lib/modules 2>/dev/null || true
}

start_engine() {
	export PATH=$DOWNLOADS/engine/usr/bin:$DOWNLOADS/engine/usr/sbin:$PATH
	export DOCKER_CONFIG=$WORK/docker-client DOCKER_HOST=unix:///run/docker.sock
	export KIND_EXPERIMENTAL_PROVIDER=docker
	unset DOCKER_CONTEXT {http,https}_proxy {HTTP,HTTPS}_PROXY
	mkdir "$DOCKER_CONFIG"
	ln -s "$DOWNLOADS/engine/usr/libexec/docker/cli-plugins" "$DOCKER_CONFIG/"

	test/kind/offline/node/usr/local/bin/shield-sysctls
	mount -t tmpfs tmpfs /run
	ip link set lo up

	cat >"$WORK/containerd.toml" <<-END
		version = 2
		root = "$WORK/containerd"
		disabled_plugins = ["io.containerd.grpc.v1.cri", "io.containerd.internal.v1.opt"]
	END
	echo '{}' >"$WORK/daemon.json"
	containerd --config "$WORK/containerd.toml" >>"$WORK/engine.log" 2>&1 &
	# A relative cgroup parent keeps the containers within the caller's limits.
	dockerd --config-file "$WORK/daemon.json" --data-root "$WORK/docker" \
		--containerd /run/containerd/containerd.sock --dns 127.0.0.1 \
		--exec-opt native.cgroupdriver=cgroupfs --cgroup-parent "$CGROUP" >>"$WORK/engine.log" 2>&1 &
	for _ in $(seq 120); do
		if docker info >/dev/null 2>&1; then return; fi
		sleep 1
	done
	echo "Docker did not start:" >&2
	tail -n 40 "$WORK/engine.log" >&2
	exit 1
}

if [ "$1" = --inside ]; then
	shift
	start_engine
	"$@"
	exit
fi

export CGROUP=sluice-kind-${WORK##*.}
had_modules=$(ls -d /lib/modules 2>/dev/null || true)
trap remove_traces EXIT
before=$(host_settings)
status=0
unshare --net --mount --pid --fork --kill-child --mount-proc "$0" --inside "$@" || status=$?
if ! diff <(echo "$before") <(host_settings) >&2; then
	echo "The run changed the host's kernel settings, as shown above." >&2
	exit 1
fi
exit "$status"
