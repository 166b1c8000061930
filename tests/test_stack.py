import numpy as np
import pytest
import torch
from scipy.special import expit
from scipy.stats import chisquare
from sklearn.datasets import load_digits
from torch.utils.data import TensorDataset

from fastrbm import BernoulliRBM, DeepBeliefNetwork, ReluRBM
from fastrbm.data import feed, shuffle
from fastrbm.inference.enumeration import bits_of

STACKS = {
    "relu": [32, 12],
    "mixed": [BernoulliRBM(32), ReluRBM(12, rule="published", positive_slope=0.7, negative_slope=0.2)],
}


@pytest.fixture(scope="module")
def stack(digits):
    return DeepBeliefNetwork([48, 16], n_iter=5, random_state=0).fit(digits[:1500])


@pytest.mark.parametrize("name", STACKS)
def test_the_torch_networks_compute_the_same_functions(name, digits):
    model = DeepBeliefNetwork(STACKS[name], n_iter=3, batch_size=64, random_state=0, device="cpu").fit(digits)
    rows, codes = torch.tensor(digits), model.transform(digits)
    assert all(type(module).__module__.startswith("torch.nn") for module in model.to_autoencoder().modules())
    np.testing.assert_allclose(model.to_torch()(rows).detach(), codes, atol=1e-5)
    np.testing.assert_allclose(model.to_autoencoder()(rows).detach(), model.inverse_transform(codes), atol=1e-5)
    assert model.history_["layer"] == [0, 0, 0, 1, 1, 1]
    assert not any(hasattr(layer, "components_") for layer in STACKS[name])


def test_each_layer_is_an_rbm_of_the_activations_below(stack, digits):
    first, second = stack.layers_
    alone = ReluRBM(**second.get_params()).fit(first.transform(digits[:1500]))
    assert alone.score(first.transform(digits)) == pytest.approx(second.score(first.transform(digits)), rel=0.02)
    assert -stack.score(digits[1500:]) < 0.25 * digits.var(0).mean()


def test_activations_that_do_not_fit_are_recomputed(stack, digits, monkeypatch):
    monkeypatch.setattr(feed, "free_bytes", lambda device: 0)
    monkeypatch.setattr(shuffle, "WINDOW_VALUES", 10_000)
    streamed = DeepBeliefNetwork([48, 16], n_iter=5, random_state=0).fit(digits[:1500])
    assert streamed.score(digits) == pytest.approx(stack.score(digits), rel=0.02)


def test_fine_tuning_improves_the_autoencoder_and_leaves_the_stack(stack, digits):
    before, network = stack.score(digits[1500:]), stack.fine_tune_autoencoder(digits[:1500], n_iter=30)
    held = torch.tensor(digits[1500:])
    assert (network(held) - held).square().mean() < -0.97 * before
    assert stack.score(digits[1500:]) == before


def test_fine_tuning_a_classifier_from_names_or_a_dataset(stack, digits):
    labels = load_digits().target
    names, options = np.array(list("abcdefghij"))[labels], {"n_iter": 20, "learning_rate": 0.01}
    by_name = stack.fine_tune_classifier(digits[:1500], names[:1500], **options)
    by_number = stack.fine_tune_classifier(
        TensorDataset(torch.tensor(digits[:1500]), torch.tensor(labels[:1500])), **options
    )
    logits = by_name(torch.tensor(digits[1500:]))
    assert (by_name.classes_[logits.argmax(1)] == names[1500:]).mean() > 0.88
    torch.testing.assert_close(by_number(torch.tensor(digits[1500:])), logits)
    with pytest.raises(ValueError, match="one label for each"):
        stack.fine_tune_classifier(digits)


def test_a_bernoulli_stacks_samples_follow_its_exact_distribution():
    random = np.random.default_rng(0)
    rows = np.eye(3).repeat(2, 1)[random.integers(3, size=600)] != (random.random((600, 6)) < 0.1)
    layers = [BernoulliRBM(4, learning_rate=0.3), BernoulliRBM(3, learning_rate=0.3)]
    model = DeepBeliefNetwork(layers, n_iter=60, batch_size=20, random_state=0).fit(rows)
    lower, top = model.layers_
    visible, middle = (bits_of(torch.arange(2**count), count).double().numpy() for count in (6, 4))
    on = expit(middle @ lower.components_ + lower.intercept_visible_)
    given_middle = np.exp(np.log(on) @ visible.T + np.log1p(-on) @ (1 - visible).T)

    counts = (model.sample(20_000, random_state=0)[:, None] == visible).all(2).sum(0)

    def p_value(chances):
        return chisquare(counts, 20_000 * chances / chances.sum()).pvalue

    assert p_value(np.exp(top.log_likelihood(middle).astype(float)) @ given_middle) > 1e-3
    assert p_value(given_middle.sum(0)) < 1e-9, "the test cannot tell whether the top layer is used"


def test_a_stack_with_relu_layers_has_no_samples(stack):
    with pytest.raises(ValueError, match="deterministic"):
        stack.sample()


def test_a_stream_may_begin_with_a_blank_chunk(digits, tmp_path):
    model = DeepBeliefNetwork(range(24, 8, -8), random_state=0).partial_fit(np.zeros((8, 64)))
    for _ in range(10):
        model.partial_fit(digits)
    model.save(tmp_path / "model")
    assert -model.score(digits) < 0.3 * digits.var(0).mean()
    with pytest.raises(ValueError, match="no longer describes"):
        model.set_params(n_components=[3]).partial_fit(digits)


def test_a_linear_code_starts_near_the_sigmoid_and_ends_better(digits):
    stack = DeepBeliefNetwork([BernoulliRBM(48), BernoulliRBM(6)], n_iter=40, random_state=0).fit(digits)

    def loss(linear_code, **options):
        return stack.fine_tune_autoencoder(digits, linear_code=linear_code, **options).history_["loss"][-1]

    assert loss(True, n_iter=1, learning_rate=1e-9) < 1.3 * loss(False, n_iter=1, learning_rate=1e-9)
    assert loss(True, n_iter=30, learning_rate=0.01) < 0.9 * loss(False, n_iter=30, learning_rate=0.01)
    with pytest.raises(ValueError, match="top layer is a BernoulliRBM"):
        DeepBeliefNetwork([4], n_iter=1).fit(digits).fine_tune_autoencoder(digits, linear_code=True)


def test_fine_tuning_learns_under_the_callers_autocast(digits):
    stack = DeepBeliefNetwork([BernoulliRBM(16)], n_iter=1, random_state=0, device="cpu").fit(digits)
    plain = stack.fine_tune_autoencoder(digits, learning_rate=0.02).history_["loss"]
    with torch.autocast("cpu"):
        lower = stack.fine_tune_autoencoder(digits, learning_rate=0.02).history_["loss"]
    assert lower[-1] < 1.05 * plain[-1] < 0.8 * plain[0]
