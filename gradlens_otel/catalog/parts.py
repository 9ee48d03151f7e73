"""The parts into which a run's time is split."""

DATA, FORWARD, BACKWARD, OPTIMIZER, OTHER = "data", "forward", "backward", "optimizer", "other"
STEP_PARTS = (DATA, FORWARD, BACKWARD, OPTIMIZER, OTHER)  # they add up to a step
COMPILE, GC, RANKS = "compile", "gc", "ranks"
INNER_PARTS = (COMPILE, GC, RANKS)  # they lie inside those
EVAL, CHECKPOINT = "eval", "checkpoint"  # phases beside the steps, as the user's own are

EPOCH_START = "epoch_start"  # the share of `data` in which a loader starts, up to its first batch
PART_COLUMNS = {part: f"{part}_seconds" for part in (*STEP_PARTS, *INNER_PARTS)}  # in the store
