"""All the readers of one run give the same weights and count, or all refuse it."""

import pickle
import warnings

import numpy as np
import pytest
from random_runs import FRAMEWORKS, RULES, Case, list_arrays, train

import jax_ema
from jax_ema import EmaWarning, checkpoint, posthoc

CAUSES = {"misplaced": "not the last", "frozen": "above 1"}


class Readers:
    """Each gives the averaged model and, if it knows one, the count."""

    def __init__(self, case, folder, tree, count):
        self.case, self.folder, self.tree, self.count = case, folder, tree, count
        self.framework = FRAMEWORKS[case.framework]
        self.last = folder / f"{count}.pkl" if case.storage == "pickle" else folder

    def list_all(self):
        found = [self.ema_params, self.load_ema, self.read]
        found += [self.posthoc] if self.count else []
        return found + ([] if self.case.storage == "pickle" else [self.ema_into, self.adopt])

    def new_model(self):
        return self.framework.make_model(7)

    def take(self, tree):
        average = jax_ema.ema_params(tree, self.framework.get_model(tree["state"]))
        return average, jax_ema.ema_metrics(tree)["count"]

    def ema_params(self):
        return self.take(self.tree)

    def restore(self):
        if self.case.storage == "pickle":
            return self.take(pickle.loads(self.last.read_bytes()))
        return self.take(checkpoint.restore(self.last, self.case.start(self.case.make_tx(), 7)))

    def load_ema(self):
        return checkpoint.load_ema(self.last, self.new_model()), None

    def read(self):
        ckpt = jax_ema.read(self.last)
        assert ckpt.step == self.count
        trained = list_arrays(self.framework.get_model(self.tree["state"]))
        for name, weight in list_arrays(dict(ckpt.online())).items():
            np.testing.assert_array_equal(weight, trained[name])
        return dict(ckpt.ema()), ckpt.count()

    def posthoc(self):
        rule = RULES[self.case.rule][0]
        run = posthoc.read(self.folder, decay=rule if self.case.rule == "warm-up" else None)
        return posthoc.reconstruct(run, rule, like=self.new_model()), run.averages[-1][0]

    def leave(self):
        like = self.case.start(self.case.make_tx(has_link=False), 7) | {"ema": self.new_model()}
        return checkpoint.restore(self.last, like, ema_into="ema")

    def ema_into(self):
        return self.leave()["ema"], None

    def adopt(self):
        checkpoint.save(self.folder.with_name("left"), self.leave())
        like = self.case.start(self.case.make_tx(), 7)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The link does not cover all", EmaWarning)
            return self.take(checkpoint.adopt(self.folder.with_name("left"), like))


@pytest.mark.usual_cases(*map(str, range(18)))
@pytest.mark.parametrize("seed", range(96))
def test_the_readers_of_a_run_agree(tmp_path, seed):
    case = Case.draw(seed)
    tree, count, true = train(case, tmp_path / "run")
    readers = Readers(case, tmp_path / "run", tree, count)
    for reader in (*readers.list_all(), readers.restore):
        if case.oddity in CAUSES:
            with pytest.raises(ValueError, match=CAUSES[case.oddity]):
                reader()
            continue
        model, found_count = reader()
        found = list_arrays(model)
        # Linen's statistics are no part of its weights, unless `like` asks for them.
        is_partial = case.framework == "linen" and reader == readers.read
        assert found.keys() == {k for k in true if not (is_partial and k.endswith(("mean", "var")))}
        assert found_count in (None, count), (case, reader)
        for name, weight in found.items():
            np.testing.assert_allclose(weight, true[name], 0, 2e-6, err_msg=f"{case} {reader}")
