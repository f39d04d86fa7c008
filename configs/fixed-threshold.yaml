# The standard Mean Teacher, for comparing with papers.
threshold: 0.7
ema_decay: 0.999
