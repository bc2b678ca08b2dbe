"""Clew's equivalents of commands and options of Slurm, kubectl and Docker, for error messages.

They are suggested and never accepted, because their meanings differ: Slurm's `--gpus` counts for
the whole job, and its `-t` is in minutes.
"""

_COMMANDS = {
    "run": "srun,sbatch,salloc,exec,qsub,bsub",
    "apps": "squeue,ps,jobs,ls,list,get,qstat",
    "containers": "pods,tasks,container list,container ls",
    "cancel": "scancel,kill,stop,delete,rm,qdel,container stop,container kill",
    "nodes": "sinfo,node list,node ls,node show",
    "history apps": "sacct",
    "usage": "sreport",
    "explain": "describe,inspect,why",
    "submit": "apply,create",
    "node drain": "drain,cordon,node cordon",
    "node undrain": "undrain,uncordon,node uncordon,node resume",
    "token list": "tokens",
    "token revoke": "token delete,token remove",
    "--help": "help",
    "--version": "version",
}
_OPTIONS = {
    "--cpu": "-c --cpus --cpus-per-task --cores",
    "--memory": "-m --mem --mem-per-cpu --mem-per-gpu --ram",
    "--gpu": "-G --gpus --gpus-per-task --gpus-per-node --gres",
    "--count": "-n -N --ntasks --nodes --array --replicas",
    "--time": "-t --timeout --walltime --max-runtime",
    "--queue": "-p -q -n -A --account --namespace",
    "--name": "-J --job-name",
    "--env": "-e --export",
    "--cwd": "-D -w --chdir --workdir",
    "--node": "-w --nodelist",
    "--selector": "-C -l --constraint",
    "--tag": "-l --label --labels",
    "--user": "-u",
    "--retries": "--restart",
}

FOREIGN_COMMANDS = {
    name: command for command, names in _COMMANDS.items() for name in names.split(",")
}
FOREIGN_OPTIONS = {
    name: [option for option, names in _OPTIONS.items() if name in names.split()]
    for name in " ".join(_OPTIONS.values()).split()
}
