"""scikit-learn's conventions, torch.nn, and other RBM libraries' models."""

import typing

import numpy as np
import pandas as pd
import pytest
import sklearn.neural_network
import torch
import typing_extensions
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

from fastrbm import RBM, BernoulliRBM, DeepBeliefNetwork, ReluLayer, ReluRBM, interop, nn

pytestmark = pytest.mark.filterwarnings("ignore::fastrbm.TrainingWarning")

DRAWN = "weights set how often rows are drawn, which equals repeating them only on average"
CANNOT_APPLY = {f"check_sample_weight_equivalence_on_{kind}_data": DRAWN for kind in ("dense", "sparse")}


@pytest.mark.parametrize(
    "estimator",
    [
        ReluRBM(3, n_iter=2),
        ReluLayer(n_iter=20),
        BernoulliRBM(3, n_iter=2),
        RBM(3, n_iter=2),
        DeepBeliefNetwork([3, 2], n_iter=2),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
def test_check_estimator(estimator, monkeypatch):
    if isinstance(estimator, BernoulliRBM):
        # The checks' data go above 1, which it must refuse, so they are brought into [0, 1] where they are made.
        from sklearn.utils import estimator_checks

        prepare = estimator_checks._enforce_estimator_tags_X

        def squash(*arguments, **options):
            prepared = prepare(*arguments, **options)
            return tuple(x / (1 + x) for x in prepared) if isinstance(prepared, tuple) else prepared / (1 + prepared)

        monkeypatch.setattr(estimator_checks, "_enforce_estimator_tags_X", squash)
    results = check_estimator(estimator, expected_failed_checks=CANNOT_APPLY, on_fail=None, on_skip=None)
    failed = {
        r["check_name"]: f"{r['exception']} {r['exception'].__cause__}" for r in results if r["status"] == "failed"
    }
    assert not {name: message for name, message in failed.items() if "needs values in [0, 1]" not in message}
    assert sum(result["status"] == "passed" for result in results) >= 40, failed


def test_pipelines_grid_search_and_data_frames(digits):
    frame, labels = pd.DataFrame(digits).add_prefix("pixel"), load_digits().target
    pipeline = make_pipeline(ReluRBM(n_iter=2, random_state=0), LogisticRegression(max_iter=300))
    search = GridSearchCV(pipeline.set_output(transform="pandas"), {"relurbm__n_components": [2, 16]}, cv=2).fit(
        frame, labels
    )
    assert search.best_params_ == {"relurbm__n_components": 16} and search.best_score_ > 0.85
    rbm = search.best_estimator_[0]
    assert list(rbm.transform(frame).columns[:2]) == ["relurbm0", "relurbm1"]
    with pytest.raises(ValueError, match="feature names"):
        rbm.transform(frame[frame.columns[::-1]])


@pytest.mark.parametrize("kind", [sklearn.neural_network.BernoulliRBM, BernoulliRBM])
def test_a_script_for_sklearn_runs_unchanged(kind, digits):
    rbm = kind(20, batch_size=10, random_state=0, verbose=True)
    rbm.learning_rate, rbm.n_iter = 0.06, 5
    features = rbm.fit_transform(digits.astype(np.float64))
    assert features.shape == (1797, 20) and features.dtype == np.float64 and rbm.components_.shape == (20, 64)
    assert rbm.gibbs(digits[:3]).dtype == bool and rbm.gibbs(digits[0]).shape == (64,)
    assert rbm.h_samples_.shape[1] == 20 and -25 < rbm.score_samples(digits > 0.5).mean() < -10
    rbm.partial_fit(digits[:7])
    assert rbm.get_feature_names_out()[0] == "bernoullirbm0"


def test_the_module_has_the_estimators_free_energy_and_trains_with_any_optimiser(binary_digits):
    data, module = torch.tensor(binary_digits), nn.BernoulliRBM(64, 10, gibbs_steps=2, seed=0)
    optimiser = torch.optim.RMSprop(module.parameters(), 0.01)
    for batch in data.split(128) * 40:
        optimiser.zero_grad()
        module.loss(batch).backward()
        optimiser.step()
    estimator = module.to_estimator()
    assert estimator.score(data) > -23.5  # independent pixels give -25.1
    torch.testing.assert_close(module.free_energy(data), estimator.free_energy(data))
    torch.testing.assert_close(nn.BernoulliRBM.from_estimator(estimator)(data), estimator.transform(data))
    twin = nn.BernoulliRBM(64, 10, gibbs_steps=2)
    twin.load_state_dict(module.state_dict())
    assert torch.equal(twin.advance(), module.advance())
    chains = module.chains.clone()
    module.eval().loss(data)
    assert torch.equal(module.chains, chains)


def conditionals_in_sklearn(model, v, h):
    return model.transform(v.numpy()), torch.sigmoid(
        h @ torch.tensor(model.components_).float() + torch.tensor(model.intercept_visible_)
    )


def conditionals_in_rbms(model, v, h):
    return model.sample_hiddens({"visible": v})["hidden_mag"], model.sample_visibles({"hidden": h})["visible_mag"]


def conditionals_in_learnergy(model, v, h):
    return model.hidden_sampling(v)[0].detach(), model.visible_sampling(h)[0].detach()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("library", ["sklearn", "rbms", "learnergy"])
def test_converted_models_have_the_same_conditionals(library, monkeypatch):
    monkeypatch.setattr(typing, "override", typing_extensions.override, raising=False)  # rbms expects Python 3.12
    pytest.importorskip(library)
    torch.manual_seed(0)
    ours = BernoulliRBM.from_parameters(torch.randn(7, 7), torch.randn(7), torch.randn(7), device="cpu")
    theirs, (v, h) = getattr(interop, f"to_{library}")(ours), torch.rand(2, 9, 7).round()
    back = getattr(interop, f"from_{library}")(theirs)
    up, down = globals()[f"conditionals_in_{library}"](theirs, v, h)
    for model in (ours, back):
        np.testing.assert_allclose(model.transform(v), up, atol=1e-6)
        np.testing.assert_allclose(model.inverse_transform(h), down, atol=1e-6)
    with pytest.raises(ValueError, match="Only a"):
        getattr(interop, f"from_{library}")(ReluRBM())
