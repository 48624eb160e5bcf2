# What sites' own guides demand of a job. Some of these machines have been retired.
#   rules     the facts, from the page at `link`
#   profile   drmaapool's options for one worker. A job adds 256 MB to `memory`.
#   request   what the submit command must then hold; the amounts are examples
#   never     what it must not hold
#   counted   Grid Engine: how the test's qconf counts a resource, inferred from the guide

- site: LUMI
  link: https://github.com/Lumi-supercomputer/lumi-userguide/blob/6c3a26c0fc8f2174e1dde45adb75def88d8010a4/docs/runjobs/scheduled-jobs/batch-job.md
  rules: An account is mandatory. Without one, sbatch answers AssocMaxSubmitJobLimit.
  profile: {backend: slurm, account: project_1}
  request: [--account=project_1]

- site: ARCHER2
  link: https://github.com/ARCHER2-HPC/archer2-docs/blob/7a5396d497a2a12a20a304eb9d3d224352c188ef/docs/user-guide/scheduler.md
  rules: Jobs name a budget, a partition and a QoS. Parallel jobs have their nodes to themselves.
  profile: {backend: slurm, account: t01, queue: standard, native: --qos=standard, workers_per_job: node}
  request: [--account=t01, --partition=standard, --qos=standard, --nodes=1, --exclusive]

- site: TACC Stampede2
  link: https://github.com/TACC/TACC-Docs/blob/1d94ecfa3d5c9a49b301e41630a3cc69636cfee9/docs/archives/hpc/stampede2.md
  rules: A job with --mem is refused.
  profile:
    {backend: slurm, queue: normal, walltime: 90min, memory: 2GB, backend_options: {memory_resource: none}}
  request: [--partition=normal, --nodes=1, --ntasks=1, "--time=01:30:00"]
  never: [--mem]

- site: OLCF Frontier
  link: https://github.com/olcf/olcf-user-docs/blob/2745903177977d57d4ad353203f5fd4df05dcc97/systems/frontier_user_guide.rst
  rules: A job names a project, a time, a partition and a number of nodes.
  profile: {backend: slurm, account: ABC123, queue: batch, walltime: 1h, workers_per_job: node}
  request: [--account=ABC123, "--time=01:00:00", --partition=batch, --nodes=1]

- site: KU Leuven Genius
  link: https://github.com/hpcleuven/VscDocumentation/blob/f320f4f800ffc18c58251f6b5dd701f4fc5e00f4/source/leuven/genius_quick_start.rst
  rules: A GPU job names an account, a cluster, a partition and its GPUs per node.
  profile:
    {backend: slurm, account: lp_myproject, queue: gpu_p100, gpus: 1, native: --clusters=genius --gpus-per-node=1}
  request: [--account=lp_myproject, --clusters=genius, --partition=gpu_p100, --nodes=1, --gpus-per-node=1]
  never: [--gres]

- site: Berkeley Lab
  link: https://raw.githubusercontent.com/lbnl-science-it/scienceit-docs/main/docs/hpc/running/slurm-overview.md
  rules: A job must name a partition, an account, a QoS, its nodes and a time. Memory is optional.
  profile: {backend: slurm, queue: part, account: acct, walltime: 1h, native: --qos=normal}
  request: [--partition=part, --account=acct, --qos=normal, --nodes=1, "--time=01:00:00"]
  never: [--mem]

- site: UCL
  link: https://github.com/UCL-RITS/mkdocs-rc-docs/blob/4674bf2d35995df382f08abbc5aa38038c77db94/mkdocs-project-dir/docs/Example_Jobscripts.md
  rules: Memory is `mem`, for each core. Scratch space is `tmpfs`. Threads use `-pe smp`.
  counted: {mem: slot, tmpfs: job}
  profile:
    {backend: sge, cpus: 16, memory: 16128MB, disk: 15GB, walltime: 10min, backend_options: {disk_resource: tmpfs}}
  request: [-pe smp 16, "-l h_rt=00:10:00,mem=1024M,tmpfs=15360M"]

- site: UCSF Wynton
  link: https://github.com/ucsf-wynton/wynton-website-hpc/blob/1390134fa1f685e9606533648fa3547491f6a3b3/docs/hpc/scheduler/submit-jobs.md
  rules: Memory is `mem_free`, for each slot. `scratch` is for the node.
  counted: {mem_free: slot, scratch: job}
  profile:
    {backend: sge, cpus: 4, memory: 7936MB, disk: 50GB, walltime: 20min, backend_options: {disk_resource: scratch}}
  request: [-pe smp 4, "-l h_rt=00:20:00,mem_free=2048M,scratch=51200M"]

- site: Sheffield ShARC
  link: https://github.com/rcgsheffield/sheffield_hpc/blob/f60c6e605e2b3413d8589915857f837010ee58d5/hpc/scheduler/drmaa.rst
  rules: Real memory is `rmem`.
  counted: {rmem: slot}
  profile: {backend: sge, cpus: 2, memory: 3840MB, walltime: 30min}
  request: [-pe smp 2, "-l h_rt=00:30:00,rmem=2048M"]

- site: NCAR Casper
  link: https://github.com/NCAR/HPC-Docs/blob/b4f71ff435a9848d4bac3ef352dc549d9bdef3db/docs/pbs/job-scripts/casper-job-script-examples-content.md
  rules: A job names a project, the queue, a time and a chunk.
  profile: {backend: pbs, account: P1, queue: casper, cpus: 1, memory: 9984MB, walltime: 30min}
  request: [-A P1, -q casper, "-l select=1:ncpus=1:mem=10240mb", "-l walltime=00:30:00"]

- site: ALCF Polaris
  link: https://github.com/argonne-lcf/user-guides/blob/7d04a3f91d5eaf6d731be6d267617c2e5cbe722e/docs/polaris/running-jobs/index.md
  rules: "`select` counts nodes. A job names the file systems that it needs."
  profile:
    {backend: pbs, account: P1, queue: debug, walltime: 1h, native: "-l select=1 -l filesystems=home:eagle"}
  request: [-l select=1, "-l filesystems=home:eagle", "-l walltime=01:00:00", -q debug, -A P1]

- site: NCI Gadi
  link: https://opus.nci.org.au/spaces/Help/pages/236880942/Job+Costs...
  reported: https://github.com/nextflow-io/nextflow/issues/1970
  rules: CPUs are asked for with `-l ncpus`. Its users report that `-l select` is refused.
  profile:
    {backend: pbs, queue: normal, cpus: 4, memory: 16128MB, walltime: 5h, backend_options: {resource_style: job-wide}}
  request: [-q normal, -l ncpus=4, -l mem=16384mb, "-l walltime=05:00:00"]
  never: [select]

- site: VSC
  link: https://github.com/hpcleuven/VscDocumentation/blob/f320f4f800ffc18c58251f6b5dd701f4fc5e00f4/source/compute/jobs/specifying_resources.rst
  rules: "`pmem` is memory for each core of `ppn`."
  profile: {backend: torque, cpus: 18, memory: 184064MB, backend_options: {memory_resource: pmem}}
  request: ["-l nodes=1:ppn=18", -l pmem=10240mb]

- site: OLCF Summit
  link: https://github.com/olcf/olcf-user-docs/blob/2745903177977d57d4ad353203f5fd4df05dcc97/systems/summit_user_guide.rst
  rules: A job names a project, a time and a number of nodes.
  profile: {backend: lsf, account: ABC123, walltime: 3h, native: -nnodes 1}
  request: [-P ABC123, "-W 3:00", -nnodes 1]
  never: [" -n "]
