"""The default auxiliary teacher of `guided`."""

from torch import nn

from selftrain import load_extension


class ContrastiveAdvisor:
    """Provides Match, whose `create_teacher` builds the default cross-fitted teacher."""

    def advisor(self) -> nn.Module:
        """Return a new, untrained Match backbone."""
        backbone: nn.Module = load_extension("backbone", "match")()
        return backbone
