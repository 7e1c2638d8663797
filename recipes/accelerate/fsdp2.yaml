# The GPUs of one machine share the routed experts, the trainable weights, their gradients and the optimizer.
# Pass --num_processes for another number of GPUs. Precision and activation checkpointing are in the recipe.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_processes: 8
fsdp_config:
  fsdp_version: 2
