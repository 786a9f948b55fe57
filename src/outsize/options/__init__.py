"""Every option, declared once. Nothing here imports torch, so `outsize --help` does not wait."""
