# Several machines, with GPUs or without. On each, add --machine_rank and --main_process_ip.
# --num_processes counts the processes of all the machines.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 2
main_process_port: 29500
rdzv_backend: static
same_network: true
