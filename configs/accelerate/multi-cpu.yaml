# Several CPU processes on one machine; --num_processes sets how many.
# Accelerate's MULTI_CPU starts them only through MPI. MULTI_GPU starts them itself, and with no
# GPU in sight train.py joins them over gloo.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
gpu_ids: "-1,-1"
num_processes: 2
