# Each GPU of one machine holds the whole model. Pass --num_processes for another number of GPUs.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_processes: 8
