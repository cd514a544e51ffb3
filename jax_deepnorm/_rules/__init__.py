"""How the operation transforms: the primitives, their derivatives, batching and meshes."""
