from edgespec.drafters.guesser import FixedTreeDrafter


class Medusa(FixedTreeDrafter):
    """A fixed tree, whose every depth has a head of its own (Cai et al., 2024)."""

    name = "medusa"
    head_methods = ("medusa",)
    shape = (
        "10 | 10 7 3 2 1 1 1 1 1 1 | 10 3 2 1 1 1 1 1 0 0 2 0 0 0 0 0 0 1 0 0 0 0 0 0 0 0 0 0 | "
        "2 0 0 0 0 0 0 0 0 0 0 0 0 0 0 0 0 0 0 0 0 0 0"
    )
