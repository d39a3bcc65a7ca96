"""Where the JAX projects that words cannot explain store an average."""

from jax_ema._files.index.candidates import Candidate
from jax_ema._files.index.index import Index
from jax_ema._files.index.locations import is_within, join, last
from jax_ema._files.layouts.claims import Bookkeeping, Claim, Copies


def openpi(index: Index) -> list[Claim]:
    """It moves the average to the item `params`, or the trained weights if there is none."""
    if not index.has("", "train_state.ema_params", "params.params", "train_state.params"):
        return []
    if "train_state.ema_params" in index.groups or "train_state.params" not in index.groups:
        return []
    copies = Copies(Candidate(index, "params.params"), Candidate(index, "train_state.params"))
    return [Claim(copies, "params")]


def keras(index: Index) -> list[Claim]:
    """Under `use_ema`, the optimizer has a variable for each weight, named after its whole path."""
    claims = []
    for state in index.holders("optimizer_variables"):
        variables = Candidate(index, join(state, "optimizer_variables"))
        trained = Candidate(index, join(state, "trainable_variables"))
        stored = {last(name): name for name in variables.tensors if name.endswith("_average")}
        wanted = {name: name.replace(".", "_") + "_average" for name in trained.tensors}
        if only := {name: stored[key] for name, key in wanted.items() if key in stored}:
            claims.append(
                _claim_keras(index, state, Candidate(index, variables.location, only=only))
            )
    return claims


def _claim_keras(index: Index, state: str, average: Candidate) -> Claim:
    rest = Candidate.first_of(index, join(state, "non_trainable_variables"))
    trained = Candidate(index, join(state, "trainable_variables"), more=(rest,) if rest else ())
    counters = (at for at in index.by_leaf.get("iteration", ()) if is_within(at, average.location))
    return Claim(
        Copies(average, trained), state, Bookkeeping(next(map(index.count, counters), None))
    )
