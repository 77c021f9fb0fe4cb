# Every GPU holds the whole model. accelerate launch --config_file recipes/launch/data_parallel.yaml
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
mixed_precision: bf16
num_machines: 1
num_processes: 8
