from maskwork.optim.optimizer import UPDATE_RULES as UPDATE_RULES  # OLD
