"""What a trace does for FSDP2 and DDP, beyond recording their collectives."""
