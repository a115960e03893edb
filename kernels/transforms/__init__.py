"""What makes an operation work under `grad`, `vmap`, meshes and JAX's debugging flags."""
