"""Whether counts follow a law."""

from scipy import stats


def fit(counts, law):
    """The p-value of a chi-square test, with the rare outcomes pooled."""
    expected = law.double() / law.double().sum() * counts.sum()
    common = expected >= 5
    observed, expected = (
        [*x[common].tolist(), *([float(x[~common].sum())] if not common.all() else [])]
        for x in (counts, expected)
    )
    return stats.chisquare(observed, expected).pvalue
