# FSDP2 over four machines of eight GPUs, which must all see the run folder under the same path.
# Launch on each with its own --machine_rank, and the first one's address as --main_process_ip.
# For DDP, set distributed_type to MULTI_GPU and remove fsdp_config.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_machines: 4
num_processes: 32
main_process_port: 29500
rdzv_backend: static
same_network: true
fsdp_config:
  fsdp_version: 2
