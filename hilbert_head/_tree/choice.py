"""The heads that the user named, or else the survey's, or else a refusal that says what to pass."""

import warnings
from collections.abc import Sequence

from hilbert_head._tree import doubts, names
from hilbert_head._tree.paths import Leaf
from hilbert_head._tree.survey import Survey, Verdict


def _listing(leaves: list[Leaf]) -> str:
    return ", ".join(map(str, leaves[:6])) or "none"


def _no_head(tree: Survey, call: str) -> str:
    if not tree.matrices:
        return (
            "Found no head: the tree holds no matrix. Pass the model's whole parameter tree, "
            "whose head must have rank 2."
        )
    layers = list({x.layer or x.path: None for x in tree.matrices if x not in tree.tables})
    tied = f" If the model is tied, use {call.format(tree.tables[0].path)}." if tree.tables else ""
    return (
        f"Found no matrix that can be the head, in {', '.join(layers[:6])}. With adapters "
        f"alone, or in a critic or a reward model, {doubts.KEEP_PLAIN}.{tied}"
    )


def _refusal(tree: Survey, call: str, *, tied: bool) -> str:
    if not tree.picks:
        return _no_head(tree, call)
    picks, largest = _listing(tree.picks), f"The largest matrices: {_listing(tree.matrices)}."
    calls = [call.format(leaf.path) for leaf in tree.picks[:6]]
    if tree.verdict == Verdict.TIED:
        doubt = doubts.doubt(tree)
        found = f"Found no head apart from the token table {picks}"
        found += f", but {doubt}" if doubt else ", so the model seems to be tied."
        if tied:
            return f"{found} If a table makes the logits, say which: {' or '.join(calls)}."
        return (
            f"{found} To train the table as the head, label with {' or '.join(calls)}. If the "
            f"model is untied, pass its head as head=. {largest}"
        )
    return {
        Verdict.STACKED: f"{picks} is named like the head, but a head is a matrix of rank 2. "
        f"{doubts.STACK}. Or pass another leaf as head=. {largest}",
        Verdict.SEVERAL: f"Several matrices could be the head: {picks}. Name one, or a list, as "
        f"in {calls[0]}.",
        Verdict.UNSURE: f"Found no matrix that is surely the head. The candidates: {picks}. Name "
        f"the right one, as in {calls[0]}. If none is the head, {doubts.KEEP_PLAIN}.",
    }[tree.verdict]


def look_up(tree: Survey, name: str) -> list[Leaf]:
    """The leaves at `name`, which may leave out leading levels, or the last if it names a layer."""
    wanted = "/" + name.strip("/")
    return (
        [leaf for leaf in tree.leaves if f"/{leaf.path}" == wanted]
        or [leaf for leaf in tree.leaves if f"/{leaf.path}".endswith(wanted)]
        or [leaf for leaf in tree.matrices if f"/{leaf.layer}".endswith(wanted)]
    )


def _named(tree: Survey, name: str) -> Leaf:
    matches = look_up(tree, name)
    # A stack of heads may be labelled, for an optimizer that maps over it.
    if len(matches) != 1 or len(matches[0].shape) not in (2, 3):
        raise ValueError(
            f"head={name!r} must match one leaf's path, and that a matrix of rank 2, but matches "
            f"{_listing(matches)}. The largest matrices: {_listing(tree.matrices)}."
        )
    return matches[0]


def choose(
    tree: Survey,
    head: str | Sequence[str] | None,
    call: str = "functools.partial(hilbert_head.head_labels, head={!r})",
    *,
    tied: bool = False,
) -> list[Leaf]:
    """`call` shows the user how to name a head. With `tied`, a token table will do.

    It warns if the user named no head, and some evidence speaks against the one that it found.
    """
    if head is None:
        sole_table = tree.verdict == Verdict.TIED and len(tree.picks) == 1
        if tree.verdict != Verdict.HEAD and not (tied and sole_table):
            raise ValueError(_refusal(tree, call, tied=tied))
        if doubt := doubts.doubt(tree):
            (pick,) = tree.picks
            confirm = f"If the choice is right, {call.format(pick.path)} silences this."
            warnings.warn(f"Taking {pick} for the head, but {doubt} {confirm}", stacklevel=3)
        return tree.picks
    paths = [head] if isinstance(head, str) else head
    if not isinstance(paths, Sequence) or not paths or not all(isinstance(p, str) for p in paths):
        raise TypeError(
            f"head must be a path such as 'lm_head/kernel', or a list of them: {head!r}."
        )
    return [_named(tree, path) for path in paths]


def choose_unmasked(
    tree: Survey, masked: list[Leaf], head: str | Sequence[str] | None, call: str
) -> list[Leaf]:
    """As `choose` with `tied`, less any head that is `masked`, as a frozen one is."""
    if head is None and masked and tree.verdict != Verdict.HEAD:
        if any(names.is_named_head(x) and not names.is_bias_or_gain(x) for x in masked):
            return []
        if not tree.picks:
            raise ValueError(_no_head(tree, call))
        raise ValueError(
            f"Some leaves are masked, such as {masked[0].path!r}, so it is unclear whether the "
            f"head is among them. If it is, {doubts.KEEP_PLAIN}. If not, name it, as in "
            f"{call.format(tree.picks[0].path)}."
        )
    paths = [head] if isinstance(head, str) else head
    if masked and isinstance(paths, Sequence) and paths:
        hidden = tree._replace(leaves=masked, matrices=masked)
        paths = [path for path in paths if look_up(tree, path) or not look_up(hidden, path)]
        if not paths:
            return []
    return choose(tree, paths, call, tied=True)
