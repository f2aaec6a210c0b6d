"""Heads whose name gives one axis, while the rest of their tree shows the other.

The labels see the whole tree, but cannot know whether the user passed `vocab_axis`. The
transformation knows, but sees the head alone. So the labels leave a note here. A note can only
cause a refusal, and never changes a result.
"""

from hilbert_head._tree.paths import Leaf

_SHOWN: dict[tuple[str, tuple[int, ...]], int | None] = {}


def note(leaf: Leaf, axis: int | None) -> None:
    _SHOWN[leaf.path, leaf.shape] = axis


def trusted_axis(leaf: Leaf) -> int:
    """The axis that the leaf's name gives, unless there is none or it is disputed."""
    named, shown = leaf.named_axis, _SHOWN.get((leaf.path, leaf.shape))
    if named is None:
        raise ValueError(
            f"Cannot tell which axis of {leaf} is the vocabulary. Pass vocab_axis=0 if there "
            f"are {leaf.shape[0]} tokens, or vocab_axis=1 if there are {leaf.shape[1]}."
        )
    if shown not in (None, named):
        raise ValueError(
            f"The name of {leaf} puts the vocabulary on axis {named}, but the rest of the model "
            f"shows {leaf.shape[1 - named]} tokens. Pass vocab_axis={shown} if that is right, or "
            f"else vocab_axis={named}."
        )
    return named
