"""Fine-tuning: data, the blockwise step, the optimiser, checkpoints and export."""
