"""The networks of the `ldm` and `ddpm` sources. diffusers is imported only when one is built."""
