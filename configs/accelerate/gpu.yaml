# One process on one GPU. With gpu_ids, a machine that has none is refused.
compute_environment: LOCAL_MACHINE
distributed_type: "NO"
gpu_ids: all
num_processes: 1
