"""t-SNE, and how well known classes separate in an embedding."""

import numpy as np
from numpy.typing import NDArray

Points = NDArray[np.float64]  # points × dimensions

RANDOM_STATE = 0
MAX_PERPLEXITY = 30.0


def tsne(vectors: Points) -> Points:
    """Embed each row in two dimensions. The same vectors always give the same result."""
    from sklearn.manifold import TSNE
    from threadpoolctl import threadpool_limits

    if len(vectors) < 2 or _all_equal(vectors):
        return np.zeros((len(vectors), 2))
    # t-SNE looks at three times as many neighbours as its perplexity.
    perplexity = min(MAX_PERPLEXITY, max(1.0, (len(vectors) - 1) / 3))
    with threadpool_limits(1):  # threads would sum the gradient in a varying order
        embedded = TSNE(perplexity=perplexity, random_state=RANDOM_STATE).fit_transform(vectors)
    return np.asarray(embedded, np.float64)


def separation(points: Points, labels: NDArray[np.int64]) -> dict[str, float]:
    """Return the Davies–Bouldin and Calinski–Harabasz scores and the within-cluster sum of squares.

    The result is empty where they are meaningless: with one class, with one point per class, or
    if all points are equal.
    """
    from sklearn.metrics import calinski_harabasz_score, davies_bouldin_score

    clusters = [points[labels == label] for label in np.unique(labels)]
    if not 2 <= len(clusters) < len(points) or _all_equal(points):
        return {}
    return {
        "db": float(davies_bouldin_score(points, labels)),
        "ch": float(calinski_harabasz_score(points, labels)),
        "wcss": float(sum(np.square(cluster - cluster.mean(0)).sum() for cluster in clusters)),
    }


def _all_equal(points: Points) -> bool:
    return not np.ptp(points, axis=0).any()
