# Site settings for hpcpm, in dask-jobqueue's own format.
#
# Copy this to ~/.config/dask/jobqueue.yaml, or to /etc/dask/ for everyone, and edit it.
# Lines that start with #~ are for sites that need them. A keyword of connect("slurm"), or a
# key in a job's [cluster] table, comes before the setting here.
jobqueue:
  slurm:
    # The partition and account. `sinfo` lists partitions. Without them, SLURM's defaults apply.
    #~ queue: normal
    #~ account: my-project

    # One worker job. Small, short jobs start soonest, and each is replaced when it ends.
    cores: 4
    #~ memory: 8GiB       # for the whole job, with a unit; by default 2 GiB for each core
    walltime: "00:30:00"  # in quotes, or YAML reads it as a number

    # What each job runs before Python starts.
    #~ job-script-prologue: ["module load python/3.11"]

    # More #SBATCH lines, and lines of ours to leave out where the site rejects them.
    #~ job-extra-directives: ["--qos=normal"]
    #~ job-directives-skip: ["--mem"]

    # By default, workers reach the scheduler by its host's name. If they can't, name the network
    # interface that the nodes share (`ip -brief address` lists them). If the login node calls
    # it something else, name that one too.
    #~ interface: ib0
    #~ scheduler-options: {interface: eth1}

    # Raise this where Python takes long to load from a busy file system.
    death-timeout: 60

    # Keys, logs and staged data go in a private folder that every node must see. By default it
    # is under ~/.local/state/hpcpm, or beside the job file.
    #~ shared-temp-directory: $SCRATCH

    # A disk on each compute node. By default its temporary folder.
    #~ local-directory: /local/$SLURM_JOB_ID

    # The job in which `hpcpm submit` runs the scheduler. Keep it off pre-emptible partitions.
    #~ driver-queue: long
    #~ driver-memory: 8GiB
    #~ driver-walltime: "24:00:00"
