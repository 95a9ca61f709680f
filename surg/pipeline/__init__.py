"""What a pipeline is written against: `Recipe`, `Stage` and `Node`. Plug-ins import it too."""
