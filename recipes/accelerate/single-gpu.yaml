# One process on one GPU: the same as plain `rlmath train`.
compute_environment: LOCAL_MACHINE
distributed_type: "NO"
num_processes: 1
