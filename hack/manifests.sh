#!/usr/bin/env bash
# Renders the chart as the kustomize base. Run it through "make manifests".
# Usage: hack/manifests.sh [DIR]
set -euo pipefail
cd "$(dirname "$0")/.."
out=${1:-cluster/standalone}

for file in rbac.yaml daemonset.yaml; do
	text=$(helm template sluice cluster/chart --namespace kube-system --set existingConfigMap=sluice --show-only "templates/$file")
	{
		echo "# Generated from cluster/chart by \"make manifests\". Do not edit."
		sed -e '1{/^---$/d}' -e '/^# Source: /d' -e '/^$/d' <<<"$text"
	} >"$out/$file"
done
