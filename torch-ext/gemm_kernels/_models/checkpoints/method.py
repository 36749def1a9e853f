"""What a `quantization_config` says, for one family of checkpoints."""

from __future__ import annotations

import copy
from collections.abc import Collection, Sequence
from typing import Any, ClassVar, NoReturn

from .scheme import Scheme


def refuse(what: str) -> NoReturn:
    raise ValueError(f"the checkpoint uses {what}, which gemm-kernels cannot run")


class Method:
    """Its constructor refuses settings that we cannot run."""

    # The list of the modules that stay plain, and the file that may repeat the settings.
    EXCEPTIONS: ClassVar[str] = "modules_to_not_convert"
    SIDECAR: ClassVar[str | None] = None

    def __init__(self, settings: dict[str, Any]) -> None:
        self.settings = settings

    def scheme(self, names: Sequence[str]) -> Scheme:
        """Of a quantised layer. It goes by `names`, of which the first is on disk."""
        raise NotImplementedError

    def check_plain(self, names: Sequence[str]) -> None:
        """Raises if the settings say that this linear layer, whose weight is plain, is not."""

    def excepting(self, names: Collection[str]) -> dict[str, Any]:
        """The settings of a checkpoint in which these layers are plain too."""
        settings = copy.deepcopy(self.settings)
        listed = settings.get(self.EXCEPTIONS) or ["lm_head"]
        settings[self.EXCEPTIONS] = list(dict.fromkeys([*listed, *names]))
        return settings

    def as_sidecar(self, settings: dict[str, Any]) -> dict[str, Any]:
        return settings

    def choice(self, key: str, default: Any, allowed: Collection[Any], within: Any = None) -> Any:
        value = (self.settings if within is None else within).get(key)
        value = default if value is None else value
        if isinstance(value, (list, dict)) or value not in allowed:
            refuse(f"{self.settings['quant_method']} with {key} {value!r}")
        return value


def side_from(key: str, value: Any) -> int | None:
    """A side of a block in a config, where -1 is the whole axis."""
    if type(value) is not int or not (value > 0 or value == -1):
        raise ValueError(f"the config's {key} is {value!r}, but must be a positive integer or -1")
    return None if value == -1 else value


def block_from(key: str, value: Any) -> tuple[int | None, int | None]:
    if not isinstance(value, (list, tuple)) or len(value) != 2:
        raise ValueError(f"the config's {key} is {value!r}, but must be two integers")
    return side_from(key, value[0]), side_from(key, value[1])
