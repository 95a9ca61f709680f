"""Class-incremental learning: the protocol, the methods, and how a step is trained and scored."""
