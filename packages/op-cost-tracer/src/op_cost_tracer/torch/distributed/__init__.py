"""What a trace does for FSDP2, DDP and `DTensor`, beyond recording their collectives."""
