import torch

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def assert_drawn_from(tokens, probabilities):
    """Pearson's test at one in a million, with tokens too rare to count alone pooled."""
    counts = torch.bincount(torch.as_tensor(tokens), minlength=len(probabilities)).double()
    assert not counts[probabilities == 0].any(), "drew a token that is masked"
    expected = probabilities.double() * len(tokens)
    rare = expected < 5
    counts, expected = (torch.cat((x[~rare], x[rare].sum()[None])) for x in (counts, expected))
    counts, expected = counts[expected > 0], expected[expected > 0]
    assert len(counts) > 1
    statistic = ((counts - expected) ** 2 / expected).sum()
    freedom = torch.tensor(len(counts) - 1.0, dtype=torch.float64)
    assert torch.special.gammaincc(freedom / 2, statistic / 2) > 1e-6, (counts, expected)
