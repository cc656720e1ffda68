import pytest
import torch

from mlplab.errors import ConfigError
from mlplab.model.options import ModelOptions
from mlplab.model.tabular import TabularEncoder
from mlplab.schema import RANK_LIMIT

LAYOUT = {"numbers": 2, "flags": 1, "shares": [[0.75, 0.25]], "levels": [40, 50], "texts": [[3, 100]]}
ROWS = torch.tensor([[0.5, -1, 1, 1, 40, 50, 7, 100, 0], [0, 2, 0, 2, 1, 1, 7, 0, 0], [1, 1, 0, 0, 0, 0, 0, 0, 0]])


def create_random_encoder(embedding=4):
    torch.manual_seed(0)
    encoder = TabularEncoder(LAYOUT, ModelOptions(embedding=embedding))
    for parameter in encoder.parameters():
        parameter.data.normal_()
    return encoder.eval()


@pytest.mark.parametrize("embedding", [0, 4])
def test_output_has_declared_width_and_is_independent_of_the_batch(embedding):
    encoder = create_random_encoder(embedding)
    assert encoder(ROWS).shape == (3, encoder.width)
    torch.testing.assert_close(encoder(ROWS[1:2]), encoder(ROWS)[1:2])


def test_unseen_level_encodes_as_the_frequency_weighted_mean():
    common, rare, unseen = create_random_encoder()(ROWS)[:, 3:5]
    torch.testing.assert_close(unseen, 0.75 * common + 0.25 * rare)


def test_forward_runs_on_meta_tensors_so_it_is_graph_capturable():
    encoder = create_random_encoder().to("meta")
    assert encoder(ROWS.to("meta")).shape == (3, encoder.width)


RANKED_LAYOUT = {"numbers": 1, "ranks": 1, "flags": 0, "shares": [], "levels": [], "texts": []}


def test_piecewise_linear_embedding_is_linear_within_bins_and_centered():
    torch.manual_seed(0)
    encoder = TabularEncoder(RANKED_LAYOUT, ModelOptions(embedding=2, bins=4))
    encoder.parts[0].mix.data.normal_()
    ranks = torch.linspace(-RANK_LIMIT, RANK_LIMIT, 9)  # the five edges, and the midpoints between them
    features = encoder(torch.stack([torch.zeros(9), ranks], 1))[:, 2:].detach()
    edges, midpoints = features[::2], features[1::2]
    torch.testing.assert_close(midpoints, (edges[1:] + edges[:-1]) / 2)
    torch.testing.assert_close(edges.diff(dim=0).T, encoder.parts[0].mix[0].detach())
    torch.testing.assert_close(midpoints.mean(0), torch.zeros(2))


def test_embeddings_are_zero_at_initialization():
    rows = torch.tensor([[0.5, -1.0]])
    encoder = TabularEncoder(RANKED_LAYOUT, ModelOptions(embedding=2, bins=4, input_scale=True))
    assert encoder(rows).tolist() == [[0.5, -1, 0, 0]]


def fit_decorrelation(rows):
    encoder = TabularEncoder(
        RANKED_LAYOUT | {"numbers": 2, "ranks": 0, "flags": 1}, ModelOptions(embedding=0, decorrelate=True)
    )
    encoder.fit([(rows,)])
    return encoder


def create_correlated_rows(count):
    """Return rows with two strongly correlated values and a binary flag."""
    signal, noise, flag = torch.randn(3, count, generator=torch.Generator().manual_seed(0))
    return torch.stack([signal, signal + 0.5 * noise, (flag > 0).float()], 1)


def test_decorrelation_preserves_column_identity_and_flags():
    rows = create_correlated_rows(5000)
    features = fit_decorrelation(rows)(rows)
    correlations = torch.cat([features[:, :2], rows[:, :2]], 1).T.corrcoef()
    assert correlations[2, 3] > 0.85 and abs(correlations[0, 1]) < 0.2
    assert correlations[0, 2] > correlations[0, 3] and correlations[1, 3] > correlations[1, 2]
    assert torch.equal(features[:, 2], rows[:, 2])


def test_decorrelation_bounds_outliers_and_regularizes_small_samples():
    assert fit_decorrelation(create_correlated_rows(5000))(torch.tensor([[20.0, -20, 0]])).abs().max() < 3
    assert fit_decorrelation(create_correlated_rows(1)).decorrelate.projection.abs().max() < 1


def test_training_with_unfitted_decorrelation_raises():
    with pytest.raises(ConfigError, match=r"model\.decorrelate is not fitted"):
        TabularEncoder(RANKED_LAYOUT, ModelOptions(decorrelate=True))(torch.zeros(2, 2))
