"""NeMo's formats: `.nemo` archives, Lightning checkpoints and NeMo 2 folders."""
