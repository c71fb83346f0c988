"""RASP programs compiled to hooked transformers. `compiling.compile` reads as the pipeline."""
