"""The 13 tasks of RULER (Hsieh et al., 2024), in our own words. See docs/retrieval.md."""

from longctx.evaluation.ruler.run import RulerGrid, RulerResult, RulerSettings, run_ruler
