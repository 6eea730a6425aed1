"""What the scheduler asks of anything that drafts."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from ailia_py.models.qwen35_assistant import Qwen35Assistant
from ailia_py.models.stack import BlockStack

from ..cache import PagedCache
from ..generation import Draft, Generation
from ..runner import Runner

__all__ = ["CacheMaker", "Decoding", "Proposer", "Turn"]

# The engine's `PagedCache`, given any of the arguments `memory`, `assistant` and `drafts`.
CacheMaker: TypeAlias = Callable[..., PagedCache]


class Turn(NamedTuple):
    """What the last look at the models found."""

    hooked: bool
    may_replay: bool


class Decoding(NamedTuple):
    """A reply of which only the newest token is not in the cache."""

    generation: Generation
    slot: int
    reserved: int  # rows that are kept for its drafts; others are found if there is room


class Proposer:
    """Drafts the next tokens of replies. Verifying them leaves the model's distribution unchanged.

    This one drafts nothing.
    """

    @property
    def modules(self) -> list[BlockStack]:
        """What it computes with, so that the scheduler notices hooks and edits."""
        return []

    @property
    def follower(self) -> Qwen35Assistant | None:
        """The module, if any, that must see every step to keep a cache in the model's pages."""
        return None

    @property
    def cache_budget(self) -> int:
        """The bytes that the last `new_cache` set aside for a cache of its own."""
        return 0

    def new_cache(self, make: CacheMaker, chunk: int) -> PagedCache:
        """The model's cache, with whatever drafts need of it. Called whenever a model changes."""
        return make()

    def propose(
        self, runner: Runner, replies: Sequence[Decoding], alone: bool, turn: Turn
    ) -> list[list[Draft]]:
        """The tokens to follow each reply's newest. `alone` says that the step holds no prompt."""
        return [[] for _ in replies]

    def expects_drafts(self, runner: Runner, replies: Sequence[Generation], turn: Turn) -> bool:
        """Whether to wait for the tokens that a GPU is drawing, rather than queue the next step."""
        return False

    def warm_up(self, runner: Runner, chunk: int, mixed: int) -> None:
        """Capture what drafting and verifying replay. The sizes are those of `Runner.warm_up`."""

    def clear(self) -> None:
        """Forget whatever it has computed."""
