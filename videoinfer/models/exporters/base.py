"""What an exporter has said of a model, and how that gives way to the user's settings."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np

from ...engines.network import InputSpec
from ...errors import SettingsError
from ...util.options import not_default
from ..outputs import Pooling
from ..settings import Settings, read_limited, stored_settings

Schema = TypeVar("Schema")
# By name, the dimensions that each of a network's outputs declares. Free ones are 0.
Outputs = Mapping[str, list[int]]
# The settings that describe outputs, and so hold for the exporter's own task alone.
_OF_THE_TASK = "head names keypoint_shape activation multi_label depth_kind".split()


class Exported(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What an exporter has said of a model. The hub's exports store it in their metadata.

    Attributes:
        origin: Where it was said, for messages.
        settings: In the form of a settings file.
        unknown: The settings that the user must give, each with the reason.
        outputs: Those that the task reads, if not all.
        source: For a model that was exported from the hub, its repository and commit.
    """

    origin: str
    settings: dict[str, Any] = {}
    unknown: dict[str, str] = {}
    outputs: tuple[str, ...] = ()
    pooling: Pooling | None = None
    source: str | None = None

    def under(self, given: Settings, image: InputSpec) -> Settings:
        """The user's settings, with their gaps filled by those that still make sense."""
        values, unknown = dict(self.settings), dict(self.unknown)

        def drop(*keys: str) -> None:
            for key in keys:
                values.pop(key, None)
                unknown.pop(key, None)

        if given.task not in (None, values.get("task")):
            drop(*_OF_THE_TASK)
        if given.head:
            unknown.pop("task", None)
        if given.resize not in (None, values.get("resize")):
            drop("crop_fraction")
        if given.size or (image.height and image.width):
            drop("size", "short_side", "stride")
        elif given.short_side and "short_side" not in values:
            drop("size")
        if image.dtype == np.uint8:
            drop("scale", "mean", "std")
        if given.std or given.scale:
            unknown.pop("mean", None)
        for key, reason in unknown.items():
            if key not in not_default(given):
                raise SettingsError(
                    f"{self.origin}: {reason}. Set {'mean and std' if key == 'mean' else key} in "
                    "the script, vi.model or a .json file of the same name beside the model."
                )
        settings = given.over(stored_settings(values, self.origin))
        is_one_size = "size" in self.settings and "short_side" not in self.settings
        if is_one_size and settings.size and not settings.short_side:
            # A detector's input would otherwise take the shape of its source.
            settings = settings.over(Settings(stride=max(settings.size)))
        return settings

    def in_force(self, final: Settings) -> dict[str, Any]:
        """The settings that it speaks of, as they have turned out: the user's may have won."""
        values = {key: value for key, value in not_default(final).items() if key in self.settings}
        return values | ({"pooling": self.pooling} if self.pooling else {})


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_limited(path))
    except (ValueError, RecursionError) as error:
        raise SettingsError(f"{path.name} is not valid JSON ({error})") from None


def checked(values: object, schema: type[Schema], origin: str) -> Schema:
    try:
        return msgspec.convert(values, schema, strict=False)
    except msgspec.ValidationError as error:
        raise SettingsError(f"{origin} cannot be read ({error})") from None
