#!/bin/bash
# Runs shardtune under a real Slurm with two nodes on this machine, and compares the losses with one process's.
# Needs root and Debian's slurmctld, slurmd and slurm-client. From the repository, with shardtune on the PATH:
#   benchmarks/checks/slurm_check.sh
# Slurm gets network and process namespaces of its own, so nothing can reach it and nothing outlives the script.
set -euo pipefail
if [ $$ -ne 1 ]; then
    exec unshare --net --uts --pid --fork --kill-child --mount-proc "$0"
fi
repository=$PWD
cd "$(mktemp -d)"
trap 'tail -n 20 ./*.log ./*.out >&2' ERR

ip link set lo up
ip address add 127.0.0.2/8 dev lo  # With only 127.0.0.1, the resolver believes that there is no IPv4.
hostname node1
echo "127.0.0.1 localhost node1 node2" > hosts
mount --bind hosts /etc/hosts
export SLURM_CONF=$PWD/slurm.conf OMP_NUM_THREADS=1
cat > slurm.conf <<EOF
ClusterName=check
SlurmctldHost=node1
SlurmUser=root
AuthType=auth/none
CredType=cred/none
MpiDefault=none
ProctrackType=proctrack/linuxproc
SlurmdParameters=config_overrides
StateSaveLocation=$PWD/state
SlurmdSpoolDir=$PWD/spool-%n
SlurmctldPidFile=$PWD/slurmctld.pid
SlurmdPidFile=$PWD/slurmd-%n.pid
SlurmctldLogFile=$PWD/slurmctld.log
SlurmdLogFile=$PWD/slurmd-%n.log
NodeName=node1 Port=17001 CPUs=16 RealMemory=131072
NodeName=node2 Port=17002 CPUs=16 RealMemory=131072
PartitionName=all Nodes=ALL Default=YES
EOF
mkdir state spool-node1 spool-node2
slurmctld
slurmd -N node1
slurmd -N node2

PYTHONPATH=$repository python - <<EOF
from pathlib import Path
from tests.support.models import tiny_model, write_token_rows
tiny_model("model")
write_token_rows(Path("rows.jsonl"), 64)
EOF
run=(--model model --dataset rows.jsonl --precision fp32 --quantization nf4 --lr_scheduler_type constant)
lines() { cat "$1/metrics.jsonl" 2>/dev/null | wc -l; }
wait_until() { for _ in $(seq 600); do eval "$1" && return; sleep 0.2; done; return 1; }

shardtune train "${run[@]}" --max_steps 100 --output_dir alone 2> alone.out
srun --nodes 2 --ntasks-per-node 2 shardtune train "${run[@]}" --max_steps 4 --layout hybrid --output_dir srun 2> srun.out
sbatch --quiet --wait --ntasks 2 --wrap "shardtune train ${run[*]} --max_steps 4 --output_dir sbatch"

# A shell with a terminal, in a step of two tasks: the command by itself, and then under an srun of its own.
cat > typed.sh <<EOF
[ "\$SLURM_PROCID" = 0 ] || exit 0
shardtune train ${run[*]} --max_steps 4 --output_dir pty &&
    srun --overlap --ntasks 2 shardtune train ${run[*]} --max_steps 4 --output_dir nested
EOF
timeout 200 script --quiet --return --command "srun --nodes 1 --ntasks 2 --pty bash typed.sh" pty.out > /dev/null
grep -q "on 1 CPU rank" pty.out
grep -q "on 2 CPU ranks" pty.out

# The example, without its GPUs. The signal is the one that Slurm sends before the time limit.
grep -v gpus-per-node "$repository/examples/train.sbatch" > train.sbatch
job=$(sbatch --parsable train.sbatch "${run[@]}" --max_steps 100 --layout shard --output_dir requeued)
wait_until '[ "$(lines requeued)" -ge 3 ]'
scancel --signal USR1 "$job"
wait_until '[ "$(squeue -h -j "$job" -o %T)" = PENDING ]'
sleep 2  # Slurm refuses to start a job in the second in which it ended.
scontrol update JobId="$job" StartTime=now
wait_until '[ -z "$(squeue -h -j "$job" -o %T)" ]'
grep Resuming "slurm-$job.out"

python - <<EOF
import json
def losses(run):
    return [json.loads(line)["loss"] for line in open(f"{run}/metrics.jsonl")]
for run, steps in (("srun", 4), ("sbatch", 4), ("pty", 4), ("nested", 4), ("requeued", 100)):
    gap = max(abs(a - b) for a, b in zip(losses(run), losses("alone")[:steps], strict=True))
    print(f"{run}: {steps} steps, losses within {gap:.1e} of one process's")
    assert gap < 1e-4
EOF
