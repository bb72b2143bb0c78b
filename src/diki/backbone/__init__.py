"""The frozen model: one block and tower, with CLIP, SigLIP and ViT weights mapped onto it."""
