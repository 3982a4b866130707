# One process for each GPU of one machine; --num_processes sets how many.
# With gpu_ids, a machine that has no GPU is refused.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
gpu_ids: all
num_processes: 2
