#!/usr/bin/env bash
# Starts a tracking server that keeps its records and artifacts in one directory: mlflow/start.sh DIRECTORY [PORT] [HOST]
# MLflow asks for no password, so give a HOST other than loopback only on a network that you trust.
set -euo pipefail
mkdir -p -m 700 "${1:?give a directory for the records}"
cd "$1"
export MLFLOW_DISABLE_TELEMETRY=true MLFLOW_SERVER_ENABLE_JOB_EXECUTION=false
# MLflow checks the Host header against DNS rebinding. A list replaces its defaults, which lack this machine's names.
hosts=(192.168.\* 10.\* 172.{16..31}.\* fc00:\* fd00:\*)
for name in localhost 127.0.0.1 '[[]::1]' '*.svc.cluster.local' '*.internal' "$HOSTNAME" \
    $(hostname -f 2>/dev/null || true) ${3:+"$3"}; do
    hosts+=("$name" "$name:*")
done
export MLFLOW_SERVER_ALLOWED_HOSTS="${MLFLOW_SERVER_ALLOWED_HOSTS:-$(IFS=,; echo "${hosts[*]}")}"
exec mlflow server --backend-store-uri sqlite:///mlflow.db --artifacts-destination "${ARTIFACTS:-$PWD/artifacts}" \
    --port "${2:-5000}" --host "${3:-127.0.0.1}" --workers 1
