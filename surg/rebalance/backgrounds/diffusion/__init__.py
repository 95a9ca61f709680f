"""What the diffusion sources share. diffusers is imported only when a network is built."""
