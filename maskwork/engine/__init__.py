"""The only code that talks to DeepSpeed: the engine, its configuration, the pipeline schedule and the patches."""
