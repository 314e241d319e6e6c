"""Running a model on caches: steps, the runners that execute them, chunked prefill, sampling and the decode loop.

It knows a model only by `CausalModel`, and so stands below `models/`, whose `prefill` and `generate` call it.
"""
