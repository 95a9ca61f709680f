import torch

from surg.rebalance.regions import region_features


def test_a_region_is_the_normalised_mean_of_the_features_under_its_mask():
    features = torch.zeros(2, 2, 1, 2)
    features[1, 0, 0, 0] = features[1, 1, 0, 1] = 5  # two cells, with orthogonal features
    masks = torch.zeros(2, 2, 4, dtype=torch.uint8)
    masks[1] = torch.tensor([[1, 1, 1, 1], [1, 1, 1, 2]])
    chosen = torch.tensor([[False, False, False], [False, True, True]])
    expected = torch.tensor([[0.8, 0.6], [0, 1]])
    torch.testing.assert_close(region_features(features, masks, chosen), expected)
