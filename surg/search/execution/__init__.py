"""Running trials on Ray: Tune, the pool of Train workers, and the cluster under them."""
