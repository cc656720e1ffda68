# Each task of a Slurm job array trains a pack of trials. Requires the slurm extra and a shared directory.
_target_: hydra_plugins.mlplab_plugins.SlurmLauncher
trials_per_job: 256
cluster: slurm # local runs the same jobs on this machine
max_requeues: 10 # after timeouts; requeues by Slurm do not count
workers: null
pack_size: null

# submitit's parameters. Add others with a plus: +hydra.launcher.slurm_qos=low
name: mlplab
timeout_min: 60
gpus_per_node: 1
cpus_per_task: 4
mem_gb: 16
slurm_partition: null
slurm_account: null
slurm_array_parallelism: 64
