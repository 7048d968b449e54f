# Where jobs run. Copy this file to launch_local.yaml and edit the copy. docs/environment.md lists every key.
# An environment variable of the same name beats a key. Keys of your own are exported to the job.
# If one of them is a token, `chmod 600` this file.

num_nodes: 2
GPUS_PER_NODE: 8
SLURM_TIME_LIMIT: '4:00:00'
MAX_REQUEUES: 10  # before a time limit or pre-emption, the job saves and requeues itself this often at most

# On a file system that all nodes share. Holds the hub cache and the container's overlay.
CACHE_DIR: /path/to/cache

# A .sqsh file runs under pyxis and a .sif file under Apptainer. Remove the line to run without a container.
CONTAINER_IMAGE: /path/to/nemo_26.06.sqsh
# Folders that the container must see, such as [/lustre]. A batch job also mounts its config's paths.
CONTAINER_MOUNT_HOST: []

# With all three empty, Slurm takes the cluster's default partition.
PARTITIONS: []             # for any number of nodes
FEW_NODES_PARTITIONS: []   # also offered for up to three nodes
SINGLE_NODE_PARTITION:     # also offered for one node, and used for the interactive shell

# With none, Slurm takes your default account. Several race each other: the first job to start cancels the rest.
SLURM_ACCOUNTS: []
SLURM_ACCOUNT_RACE: 0      # 1 takes the list below instead
SLURM_ACCOUNTS_RACE: []
