from maskwork.engine.zero import load_deepspeed as load_deepspeed  # OLD
