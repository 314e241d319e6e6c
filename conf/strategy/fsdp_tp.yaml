name: fsdp_tp
