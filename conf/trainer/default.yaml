# The defaults of `TrainerConfig`.
