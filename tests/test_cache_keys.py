"""Changes to our code that must not change a cache key. `tests/release` checks the real keys."""

from dataclasses import dataclass
from typing import Annotated

from router_core.settings import AddedLater, Settings
from tasks.engine.keys import Keyed, RenamedFrom


class OldConfig(Settings):
    rank: int = 16


class NewConfig(OldConfig):
    recipe: Annotated[str, AddedLater("independent")] = "shared"


class UnmarkedConfig(OldConfig):
    recipe: str = "independent"


@dataclass(frozen=True)
class Old(Keyed):
    stage, version = "adapter", 1

    config: Settings
    domain: str


@dataclass(frozen=True)
class MovedAndRenamed(Keyed):
    __module__ = "somewhere.else"
    stage, version = "adapter", 1

    subset: Annotated[str, RenamedFrom("domain")]
    config: Settings
    warm_up: Annotated[int, AddedLater(0)] = 0


RELEASED = Old(OldConfig(), "all").key


def test_a_new_setting_changes_the_key_only_when_it_changes_the_behaviour():
    assert Old(NewConfig(recipe="independent"), "all").key == RELEASED
    assert Old(NewConfig(), "all").key != RELEASED
    assert Old(UnmarkedConfig(), "all").key != RELEASED


def test_a_step_keeps_its_key_when_it_is_moved_renamed_and_given_a_new_field():
    assert MovedAndRenamed("all", OldConfig()).key == RELEASED
    assert MovedAndRenamed("all", OldConfig(), warm_up=5).key != RELEASED
    assert MovedAndRenamed("some", OldConfig()).key != RELEASED
