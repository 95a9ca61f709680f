#!/usr/bin/env bash
# Runs a command on a Ray cluster that lasts as long as a Slurm job. From the repository's root,
# with surg's environment active:
#
#   sbatch cluster/slurm.sh sweeps/dwf_search.py --data NAME --name dwf --trials 200
#
#SBATCH --job-name=surg
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=16
#SBATCH --gpus-per-node=4
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --no-kill
#SBATCH --requeue
#SBATCH --signal=B:USR1@120
#SBATCH --open-mode=append
set -euo pipefail

export RAY_USAGE_STATS_ENABLED=0
export RAY_USAGE_STATS_REPORT_URL=
export RAY_ENABLE_UV_RUN_RUNTIME_ENV=0
export MLFLOW_DISABLE_TELEMETRY=true
export MLFLOW_MODEL_CATALOG_URI=
export MLFLOW_SKIP_PIP_REQUIREMENTS_CHECK=true
export HF_HUB_DISABLE_TELEMETRY=1
export ORT_DISABLE_TELEMETRY=1
export DO_NOT_TRACK=1
export AWS_EC2_METADATA_DISABLED="${AWS_EC2_METADATA_DISABLED:-true}"

# Other users share the network. The token lasts one job, and is on no command line.
RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
export RAY_AUTH_MODE=token RAY_AUTH_TOKEN
# Not TMPDIR, which can be too long for a socket's name.
export RAY_TMPDIR="${RAY_TMPDIR:-/tmp/surg-$SLURM_JOB_ID}"

PRIVATE_ADDRESS='^(10|127|192\.168|172\.(1[6-9]|2[0-9]|3[01]))\.'
steps=() # the pids of the srun steps, one per node
child=   # the pid of the command that this script is waiting for

fail() {
  echo "Error: $2" >&2
  exit "$1"
}

address_of() {
  local address
  address=$(getent ahostsv4 "$1${NODE_SUFFIX:-}" | awk 'NR == 1 { print $1 }') ||
    fail 2 "$1${NODE_SUFFIX:-} has no IPv4 address. Check NODE_SUFFIX."
  [[ $address =~ $PRIVATE_ADDRESS || ${ALLOW_PUBLIC_ADDRESSES:-} == 1 ]] ||
    fail 2 "$1 is at $address, which is not private. Choose an internal network with NODE_SUFFIX \
or, behind a firewall, set ALLOW_PUBLIC_ADDRESSES=1."
  echo "$address"
}

start_node() {
  local index=$1
  shift
  # quiet_ray.py keeps the head from querying cloud metadata addresses.
  srun --nodes=1 --ntasks=1 --nodelist="${nodes[index]}" --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    --export=ALL python cluster/quiet_ray.py start --block "$@" \
    --node-ip-address="${addresses[index]}" \
    --num-cpus="$SLURM_CPUS_PER_TASK" --num-gpus="${SLURM_GPUS_ON_NODE:-0}" \
    --object-store-memory=500000000 \
    --dashboard-agent-listen-port=0 --min-worker-port=0 --max-worker-port=0 >&2 &
  steps+=($!)
}

await_nodes() {
  python cluster/await_nodes.py "$1" &
  child=$!
  while kill -0 "$child" 2>/dev/null; do
    for step in "${steps[@]}"; do
      kill -0 "$step" 2>/dev/null || fail 1 "Ray ended on a node. Its message is above."
    done
    sleep 0.2
  done
  wait "$child"
}

# Waits until process $1 has ended, and fails if that takes more than $2 seconds.
await_exit() {
  local tenths
  for ((tenths = 0; tenths < $2 * 10; tenths++)); do
    kill -0 "$1" 2>/dev/null || return 0
    sleep 0.1
  done
  return 1
}

# A driver that hangs must not use up the two minutes in which the job can queue again.
stop_process() {
  if kill "$1" 2>/dev/null; then await_exit "$1" 60 || kill -KILL "$1" || true; fi
}

# The driver stops first, so that it can close its runs, and the head last.
stop_all() {
  stop_process "$child"
  for ((index = ${#steps[@]} - 1; index >= 0; index--)); do stop_process "${steps[index]}"; done
}

# scancel signals the driver too, and a second signal would interrupt it as it closes its runs.
cancel() {
  await_exit "$child" 20 || true
  exit 143
}

# The same command continues a sweep, so a job that is about to run out of time queues again.
requeue() {
  stop_all
  scontrol requeue "$SLURM_JOB_ID"
  exit 0
}

(($#)) || fail 2 "Name a command, as in: sbatch cluster/slurm.sh cluster/smoke.py"
[[ -f cluster/quiet_ray.py ]] || fail 2 "Run sbatch in the repository's root."

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
addresses=()
for node in "${nodes[@]}"; do
  address=$(address_of "$node")
  addresses+=("$address")
done
port=${HEAD_PORT:-6379}
export RAY_ADDRESS="${addresses[0]}:$port"

trap stop_all EXIT
trap cancel TERM
trap requeue USR1
trap 'exit 0' USR2 # from `scancel --batch --signal=USR2`, which leaves Ray up for the driver

srun --ntasks-per-node=1 mkdir -p -m 700 "$RAY_TMPDIR"
start_node 0 --head --port="$port" --ray-client-server-port=$((port + 1)) --include-dashboard=false
await_nodes 1
for ((worker = 1; worker < ${#nodes[@]}; worker++)); do
  start_node "$worker" --address="$RAY_ADDRESS"
done
await_nodes "${#nodes[@]}"

"$@" & # in the background, or the shell would delay its traps until the command ends
child=$!
wait "$child"
